#include "families/gguf/place.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "families/family.h"
#include "families/gguf/family.h"

namespace graft {
namespace {

constexpr ModuleNames kNames("", "blk", false,
                             {
                                 {Role::Embedding, "token_embd"},
                                 {Role::PositionEmbedding, "position_embd"},
                                 {Role::PerLayerEmbedding, "per_layer_token_embd"},
                                 {Role::PerLayerProjection, "per_layer_model_proj"},
                                 {Role::PerLayerProjectionNorm, "per_layer_proj_norm"},
                                 {Role::MixerNorm, "attn_norm"},
                                 {Role::Query, "attn_q"},
                                 {Role::Key, "attn_k"},
                                 {Role::Value, "attn_v"},
                                 {Role::QueryKeyValue, "attn_qkv"},
                                 {Role::QueryNorm, "attn_q_norm"},
                                 {Role::KeyNorm, "attn_k_norm"},
                                 {Role::AttentionSinks, "attn_sinks"},
                                 {Role::QueryDown, "attn_q_a"},
                                 {Role::QueryDownNorm, "attn_q_a_norm"},
                                 {Role::QueryUp, "attn_q_b"},
                                 {Role::LatentDown, "attn_kv_a_mqa"},
                                 {Role::LatentNorm, "attn_kv_a_norm"},
                                 {Role::LatentUp, "attn_kv_b"},
                                 {Role::AttentionOutput, "attn_output"},
                                 {Role::DeltaInput, "attn_qkv"},
                                 {Role::DeltaGate, "attn_gate"},
                                 {Role::DeltaStrength, "ssm_beta"},
                                 {Role::DeltaDecay, "ssm_alpha"},
                                 {Role::DeltaRates, "ssm_ba"},
                                 {Role::DeltaConvolution, "ssm_conv1d"},
                                 {Role::DeltaDecayBias, "ssm_dt"},
                                 {Role::DeltaDecayLog, "ssm_a"},
                                 {Role::DeltaNorm, "ssm_norm"},
                                 {Role::DeltaOutput, "ssm_out"},
                                 {Role::MixerOutputNorm, "post_attention_norm"},
                                 {Role::FeedForwardNorm, "ffn_norm"},
                                 {Role::Gate, "ffn_gate"},
                                 {Role::Up, "ffn_up"},
                                 {Role::GateUp, "ffn_up"},
                                 {Role::Down, "ffn_down"},
                                 {Role::Router, "ffn_gate_inp"},
                                 {Role::SelectionBias, "exp_probs_b"},
                                 {Role::ExpertGateUp, "ffn_gate_up_exps"},
                                 {Role::ExpertDown, "ffn_down_exps"},
                                 {Role::SharedGate, "ffn_gate_shexp"},
                                 {Role::SharedUp, "ffn_up_shexp"},
                                 {Role::SharedDown, "ffn_down_shexp"},
                                 {Role::SharedWeight, "ffn_gate_inp_shexp"},
                                 {Role::RouterNorm, "ffn_gate_inp"},
                                 {Role::ExpertScales, "ffn_down_exps"},
                                 {Role::ExpertsNorm, "pre_ffw_norm_2"},
                                 {Role::DenseOutputNorm, "post_ffw_norm_1"},
                                 {Role::ExpertsOutputNorm, "post_ffw_norm_2"},
                                 {Role::FeedForwardOutputNorm, "post_ffw_norm"},
                                 {Role::PerLayerGate, "inp_gate"},
                                 {Role::PerLayerOutput, "proj"},
                                 {Role::PerLayerOutputNorm, "post_norm"},
                                 {Role::StreamScale, "layer_output_scale"},
                                 {Role::FinalNorm, "output_norm"},
                                 {Role::Head, "output"},
                             });

std::string_view ending_of(Role role) {
  if (role == Role::DeltaDecayBias || role == Role::SelectionBias) return ".bias";
  if (role == Role::RouterNorm || role == Role::ExpertScales) return ".scale";
  return role == Role::DeltaDecayLog ? "" : ".weight";
}

std::string name_in_block(int block, std::string_view name) {
  if (block == kNoBlock) return std::string(name);
  return fmt::format("{}.{}.{}", kNames.blocks, block, name);
}

// After `skipped` places, value heads of `size` places: first each key head's first, then each
// one's second. transformers keeps a key head's together.
Order tiled_order(const GatedDeltaNetSpec& delta, Index size, Index skipped = 0) {
  const Index per_key_head = delta.value_heads / delta.num_k_heads;
  return {skipped + delta.value_heads * size, [&](Index place) {
            if (place < skipped) return place;
            const Index head = (place - skipped) / size;
            const Index grouped =
                head % delta.num_k_heads * per_key_head + head / delta.num_k_heads;
            return place + (grouped - head) * size;
          }};
}

void tile_heads(Role role, const GatedDeltaNetSpec& delta, StoredForm& form) {
  if (role == Role::DeltaInput || role == Role::DeltaConvolution) {
    form.outputs = tiled_order(delta, delta.value_size, 2 * delta.keys());
  } else if (role == Role::DeltaGate) {
    form.outputs = tiled_order(delta, delta.value_size);
  } else if (role == Role::DeltaOutput) {
    form.inputs = tiled_order(delta, delta.value_size);
  } else if (role == Role::DeltaStrength || role == Role::DeltaDecay ||
             role == Role::DeltaDecayBias || role == Role::DeltaDecayLog) {
    form.outputs = tiled_order(delta, 1);
  }
}

// All queries, then keys, values and gates. transformers goes key head by key head.
Order ungrouped_order(const GatedDeltaNetSpec& delta) {
  const Index values = delta.values() / delta.num_k_heads;
  const Index per_head = 2 * (delta.key_size + values);
  return {delta.num_k_heads * per_head, [&](Index place) {
            Index within_head = 0;
            for (const Index size : {delta.key_size, delta.key_size, values}) {
              if (place < delta.num_k_heads * size) {
                return place / size * per_head + within_head + place % size;
              }
              place -= delta.num_k_heads * size;
              within_head += size;
            }
            return place / values * per_head + within_head + place % values;
          }};
}

class Placer {
 public:
  Placer(const Architecture& model, const Gguf* file)
      : model_(model), family_(find_gguf_family(model)), file_(file) {}

  std::vector<GgufPlace> places() const {
    std::vector<GgufPlace> all;
    all.reserve(model_.modules.size());
    for (const ModuleSpec& module : model_.modules) all.push_back(place_of(module));
    for (const GgufJoin& pair : family_.joins) join(pair, all);
    return all;
  }

 private:
  // Files differ in some choices, of which the converter makes `usual`.
  bool holds(const std::string& name, bool usual) const {
    return file_ != nullptr ? file_->contains(name + ".weight") : usual;
  }

  std::string_view own_name(Role role) const {
    const auto named = std::ranges::find(family_.names, role, &GgufName::role);
    return named != family_.names.end() ? named->name
                                        : kNames.roles[static_cast<std::size_t>(role)];
  }

  GgufPlace place_of(const ModuleSpec& module) const {
    const Role role = module.role;
    const std::string name = name_in_block(module.block, own_name(role));
    GgufPlace place{.name = name,
                    .pieces = {{name, 0, module.out}},
                    .groups = module.experts,
                    .ending = ending_of(role),
                    .as_decay = role == Role::DeltaDecayLog,
                    .stays_f32 = !module.is_matrix() || role == Role::PositionEmbedding ||
                                 role == Role::Router || role == Role::SharedWeight};
    place.form.transposed = module.kind != ModuleKind::Embedding && module.stored_transposed;
    if (module.kind == ModuleKind::Norm && role != Role::DeltaNorm) {
      place.form.offset = model_.spec.norm.offset;
    }
    if (role == Role::ExpertGateUp && !holds(name, family_.fuses_experts)) {
      place.split("ffn_gate_exps", module.out / 2, "ffn_up_exps");
    }
    if (module.block != kNoBlock) {
      std::visit([&](const auto& mixer) { this->arrange(module, mixer, place); },
                 model_.spec.blocks[module.block].mixer);
    }
    if (family_.adjust != nullptr) family_.adjust(model_.spec, module, place);
    return place;
  }

  void arrange(const ModuleSpec& module, const AttentionSpec& attention, GgufPlace& place) const {
    if (family_.interleaved_rope && (module.role == Role::Query || module.role == Role::Key)) {
      place.form.outputs = paired_order(attention.head_size);
    }
  }

  void arrange(const ModuleSpec& module, const MlaSpec& latent, GgufPlace& place) const {
    if (module.role != Role::LatentUp || holds(place.name, false)) return;
    place.groups = latent.heads;
    place.pieces[0].count /= latent.heads;
    place.split("attn_k_b", latent.qk_nope_head_dim, "attn_v_b");
    place.pieces[0].transposed = true;
  }

  void arrange(const ModuleSpec& module, const GatedDeltaNetSpec& delta, GgufPlace& place) const {
    if (family_.tiles_heads && delta.value_heads > delta.num_k_heads) {
      tile_heads(module.role, delta, place.form);
    }
    if (module.role != Role::DeltaInput || !delta.fused_projections) return;
    place.name = place.pieces[0].name = name_in_block(module.block, "ssm_in");
    if (holds(place.name, false)) return;
    place.form.outputs = ungrouped_order(delta);
    place.split(own_name(Role::DeltaInput), delta.channels(), own_name(Role::DeltaGate));
  }

  void join(const GgufJoin& pair, std::vector<GgufPlace>& all) const {
    const std::vector<ModuleSpec>& modules = model_.modules;
    std::optional<ModuleId> head;
    for (ModuleId id = 0; id < modules.size(); ++id) {
      if (modules[id].role == pair.head) head = id;
      if (modules[id].role != pair.tail || !head || modules[*head].block != modules[id].block) {
        continue;
      }
      const std::string name = name_in_block(modules[id].block, pair.name);
      if (!holds(name, true)) continue;
      const Index rows = modules[*head].out + modules[id].out;
      all[*head].joint = {name, 0, rows};
      all[id].joint = {name, modules[*head].out, rows};
    }
  }

  const Architecture& model_;
  const GgufFamily& family_;
  const Gguf* file_;
};

}  // namespace

// Through doubles, so that the result is the nearest f32 under any maths library.
float GgufPlace::stored_value(float model) const {
  return as_decay ? static_cast<float>(-std::exp(double{model})) : model + form.offset;
}

float GgufPlace::model_value(float stored) const {
  return as_decay ? static_cast<float>(std::log(double{-stored})) : stored - form.offset;
}

void GgufPlace::split(std::string_view head, Index at, std::string_view tail) {
  const std::string block = name.substr(0, name.find('.', kNames.blocks.size() + 1) + 1);
  const Index count = pieces.front().count;
  pieces = {{block + std::string(head), 0, at}, {block + std::string(tail), at, count - at}};
}

Shape GgufPlace::weight_shape(const ModuleSpec& module, const GgufPiece& piece) const {
  if (module.kind == ModuleKind::Norm || module.kind == ModuleKind::Vector) return {piece.count};
  Shape shape = {piece.count, module.in};
  if (piece.transposed || module.kind == ModuleKind::Embedding) std::ranges::reverse(shape);
  if (groups > 0) shape.insert(shape.begin(), groups);
  return shape;
}

Shape GgufPlace::bias_shape(const GgufPiece& piece) const {
  return groups > 0 ? Shape{groups, piece.count} : Shape{piece.count};
}

std::vector<GgufPlace> gguf_places(const Architecture& model, const Gguf* file) {
  return Placer(model, file).places();
}

void fit_spec_to_places(Architecture& model, const std::vector<GgufPlace>& places) {
  for (ModuleId id = 0; id < places.size(); ++id) {
    if (!places[id].form.outputs) continue;
    const ModuleSpec& module = model.modules[id];
    BlockSpec& block = model.spec.blocks.at(module.block);
    if (module.role == Role::Query) {
      std::get<AttentionSpec>(block.mixer).interleaved = true;
    } else if (module.role == Role::ExpertGateUp) {
      std::get<ExpertsSpec>(block.feed_forward).gate.interleaved = false;
    } else if (module.role == Role::DeltaInput) {
      std::get<GatedDeltaNetSpec>(block.mixer).grouped_input = false;
    } else if (module.role == Role::DeltaDecayLog) {
      std::get<GatedDeltaNetSpec>(block.mixer).tiled_heads = true;
    }
  }
}

}  // namespace graft
