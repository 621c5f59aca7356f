#include "families/architecture.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "families/family.h"

namespace graft {
namespace {

// A vision model that, given only text, runs its text model unchanged.
struct Wrapper {
  std::string_view type;
  std::string_view body;
  // transformers' defaults.
  std::string_view family;
  bool tied_head = false;
  // In transformers its head leaves out the soft cap that the text model's own has.
  bool drops_logit_cap = false;
};

constexpr std::array kWrappers = {
    Wrapper{"gemma3", "model.language_model", "gemma3_text", true, true},
    Wrapper{"gemma4", "model.language_model", "gemma4_text", true},
    Wrapper{"gemma4_unified", "model.language_model", "gemma4_unified_text", true},
    Wrapper{"idefics3", "model.text_model", "llama", false},
    Wrapper{"llava", "model.language_model", "llama", false},
    Wrapper{"mistral3", "model.language_model", "mistral", true},
    Wrapper{"smolvlm", "model.text_model", "llama", false},
};

void refuse_unimplemented(const Config& config) {
  if (!config.flag("is_causal", true))
    config.refuse("is_causal", "but Graft's attention is causal");
}

class ModuleLister {
 public:
  ModuleLister(const ModelSpec& spec, const ModuleNames& names) : spec_(spec), names_(names) {}

  std::vector<ModuleSpec> list() && {
    embedding(Role::Embedding, spec_.vocabulary, spec_.hidden);
    if (spec_.learned_positions) {
      embedding(Role::PositionEmbedding, spec_.max_positions, spec_.hidden);
    }
    const PerLayerInputSpec& per_layer = spec_.per_layer_input;
    if (per_layer.width > 0) {
      const Index all_blocks = per_layer.width * std::ssize(spec_.blocks);
      embedding(Role::PerLayerEmbedding, per_layer.vocabulary, all_blocks);
      linear(Role::PerLayerProjection, spec_.hidden, all_blocks, false);
      norm(Role::PerLayerProjectionNorm, per_layer.width);
    }
    for (const BlockSpec& block : spec_.blocks) {
      ++block_;
      list_block(block);
    }
    block_ = kNoBlock;
    norm(Role::FinalNorm, spec_.hidden);
    modules_.push_back(
        {"lm_head", Role::Head, kNoBlock, ModuleKind::Linear, spec_.hidden, spec_.vocabulary});
    return std::move(modules_);
  }

 private:
  void list_block(const BlockSpec& block) {
    norm(Role::MixerNorm, spec_.hidden);
    std::visit([this](const auto& mixer) { this->sublayer(mixer); }, block.mixer);
    if (block.output_norms) norm(Role::MixerOutputNorm, spec_.hidden);
    norm(Role::FeedForwardNorm, spec_.hidden);
    std::visit([this](const auto& layer) { this->sublayer(layer); }, block.feed_forward);
    if (block.output_norms) norm(Role::FeedForwardOutputNorm, spec_.hidden);
    if (const Index width = spec_.per_layer_input.width; width > 0) {
      linear(Role::PerLayerGate, spec_.hidden, width, false);
      linear(Role::PerLayerOutput, width, spec_.hidden, false);
      norm(Role::PerLayerOutputNorm, spec_.hidden);
    }
    if (block.scales_stream) buffer(Role::StreamScale, 1);
  }

  void sublayer(const AttentionSpec& attention) {
    const Index queries = attention.heads * attention.head_size;
    const Index keys = attention.key_heads * attention.head_size;
    const bool has_keys = !attention.reuses_keys;
    if (attention.fused_projection) {
      linear(Role::QueryKeyValue, spec_.hidden, queries + 2 * keys, attention.projection_bias);
    } else {
      linear(Role::Query, spec_.hidden, queries, attention.projection_bias);
      if (has_keys) linear(Role::Key, spec_.hidden, keys, attention.projection_bias);
      if (has_keys && !attention.keys_as_values) {
        linear(Role::Value, spec_.hidden, keys, attention.projection_bias);
      }
    }
    if (attention.head_norms) {
      norm(Role::QueryNorm, attention.head_size);
      if (has_keys) norm(Role::KeyNorm, attention.head_size);
    }
    linear(Role::AttentionOutput, queries, spec_.hidden, attention.output_bias);
  }

  void sublayer(const DenseFeedForwardSpec& layer) {
    if (layer.fused_projection) {
      linear(Role::GateUp, spec_.hidden, 2 * layer.width, layer.bias);
    } else {
      if (layer.gated) linear(Role::Gate, spec_.hidden, layer.width, layer.bias);
      linear(Role::Up, spec_.hidden, layer.width, layer.bias);
    }
    linear(Role::Down, layer.width, spec_.hidden, layer.bias);
  }

  void embedding(Role role, Index ids, Index width) {
    modules_.push_back({name(role), role, block_, ModuleKind::Embedding, ids, width, false, true});
  }

  void norm(Role role, Index size) {
    modules_.push_back({name(role), role, block_, ModuleKind::Norm, 1, size, spec_.norm.centered});
  }

  void buffer(Role role, Index size) {
    modules_.push_back({.name = name(role),
                        .role = role,
                        .block = block_,
                        .kind = ModuleKind::Norm,
                        .in = 1,
                        .out = size,
                        .is_buffer = true});
  }

  void linear(Role role, Index in, Index out, bool bias) {
    modules_.push_back(
        {name(role), role, block_, ModuleKind::Linear, in, out, bias, names_.transposed});
  }

  std::string name(Role role) const {
    const std::string_view own = names_.roles[static_cast<std::size_t>(role)];
    if (block_ == kNoBlock) return fmt::format("{}.{}", names_.body, own);
    return fmt::format("{}.{}.{}.{}", names_.body, names_.blocks, block_, own);
  }

  const ModelSpec& spec_;
  const ModuleNames& names_;
  int block_ = kNoBlock;
  std::vector<ModuleSpec> modules_;
};

}  // namespace

Architecture read_architecture(const Config& config) {
  const std::string type = config.text("model_type", "");
  const auto* wrapper = std::ranges::find(kWrappers, type, &Wrapper::type);
  const bool wrapped = wrapper != kWrappers.end();
  const Config text = wrapped ? config.section("text_config") : config;
  const std::string_view default_family = wrapped ? wrapper->family : "";

  const Family& family = find_family(text, default_family);
  refuse_unimplemented(config);
  refuse_unimplemented(text);
  Architecture result{.family = text.text("model_type", default_family),
                      .spec = family.read_spec(text),
                      .definition = &family,
                      .text_config = text};
  ModuleNames names = family.names;
  if (wrapped) {
    if (!config.has("text_config")) config.refuse("text_config", "so the text model is unknown");
    refuse_per_layer_config(config);
    if (wrapper->drops_logit_cap && result.spec.logit_soft_cap != 0) {
      text.refuse("final_logit_softcapping",
                  "which transformers applies to the text model alone but not inside this one; set "
                  "it to null to run without it");
    }
    result.wrapper = type;
    result.spec.tied_head |= config.flag("tie_word_embeddings", wrapper->tied_head);
    names.body = wrapper->body;
  }
  result.modules = list_modules(result.spec, names);
  return result;
}

std::vector<ModuleSpec> list_modules(const ModelSpec& spec, const ModuleNames& names) {
  return ModuleLister(spec, names).list();
}

std::string_view bare_name(std::string_view name) {
  // transformers' bodies, then what PEFT, DistributedDataParallel and torch.compile put in front.
  constexpr std::array<std::string_view, 7> kContainers = {
      "model.",      "transformer.", "language_model.", "text_model.",
      "base_model.", "module.",      "_orig_mod."};
  const auto leads = [&](std::string_view container) { return name.starts_with(container); };
  while (std::ranges::any_of(kContainers, leads)) name.remove_prefix(name.find('.') + 1);
  return name;
}

bool is_derived_tensor(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq") || name.ends_with(".position_ids");
}

}  // namespace graft
