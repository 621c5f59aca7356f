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
  std::string_view head = "lm_head";
};

constexpr std::array kWrappers = {
    Wrapper{"gemma3", "model.language_model", "gemma3_text", true, true},
    Wrapper{"gemma4", "model.language_model", "gemma4_text", true},
    Wrapper{"gemma4_unified", "model.language_model", "gemma4_unified_text", true},
    Wrapper{"idefics3", "model.text_model", "llama", false},
    Wrapper{"llama4", "language_model.model", "llama4_text", false, false,
            "language_model.lm_head"},
    Wrapper{"llava", "model.language_model", "llama", false},
    Wrapper{"mistral3", "model.language_model", "mistral", true},
    Wrapper{"qwen3_5", "model.language_model", "qwen3_5_text", false},
    Wrapper{"qwen3_5_moe", "model.language_model", "qwen3_5_moe_text", false},
    Wrapper{"qwen4", "model.language_model", "qwen4_text", false},
    Wrapper{"qwen4_exp", "model.language_model", "qwen4_exp_text", false},
    Wrapper{"qwen4_moe", "model.language_model", "qwen4_moe_text", false},
    Wrapper{"smolvlm", "model.text_model", "llama", false},
};

void refuse_unimplemented(const Config& config) {
  if (!config.flag("is_causal", true))
    config.refuse("is_causal", "but Graft's attention is causal");
}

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
  if (wrapped) result.modules.back().name = wrapper->head;
  return result;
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
