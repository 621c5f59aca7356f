#include "families/model_spec.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "base/hash.h"

namespace graft {
namespace {

class Hasher {
 public:
  template <class... Numbers>
  void add_numbers(Numbers... numbers) {
    const std::array values = {static_cast<double>(numbers)...};
    state_ = hash_bytes(std::as_bytes(std::span(values)), state_);
  }

  void add(std::span<const float> values) { state_ = hash_bytes(std::as_bytes(values), state_); }

  void add_if_set(std::string_view name, double value, double usual = 0) {
    if (value == usual) return;
    state_ = hash_text(name, state_);
    add_numbers(value);
  }

  void add(const AttentionSpec& spec) {
    add_numbers(spec.heads, spec.scale, spec.window, spec.rope);
    add_if_set("neighbour pairs", spec.interleaved);
    add_if_set("RoPE magnitude", spec.rope_magnitude, 1);
    add_if_set("score cap", spec.soft_cap);
    add_if_set("value norm", spec.value_norm);
    add_if_set("keys as values", spec.keys_as_values);
    add_if_set("shared slot", spec.shared_slot, -1);
    add_if_set("reuses keys", spec.reuses_keys);
    add_if_set("unit heads", spec.unit_heads);
    add_if_set("chunk", static_cast<double>(spec.chunk));
    if (spec.temperature.scale != 0) add_numbers(spec.temperature.scale, spec.temperature.period);
    const IndexerSpec& indexer = spec.indexer;
    if (indexer.heads > 0) add_numbers(indexer.heads, indexer.budget, indexer.group);
  }

  void add(const MlaSpec& spec) {
    add_numbers(spec.heads, spec.qk_nope_head_dim, spec.scale, spec.rope, spec.interleaved,
                spec.rope_magnitude, spec.epsilon);
  }

  void add(const GatedDeltaNetSpec& spec) {
    add_numbers(spec.num_k_heads, spec.value_heads, spec.function, spec.gate_function,
                spec.grouped_input, spec.tiled_heads);
  }

  void add(const ExpertsSpec& spec) {
    const RoutingRule& rule = spec.routing;
    add_numbers(rule.experts, rule.chosen, rule.scores, rule.renormalize, rule.scale);
    // With every group open, they change nothing.
    if (rule.chosen_groups < rule.groups)
      add_numbers(rule.groups, rule.chosen_groups, rule.group_score);
    add_numbers(spec.gate.function, spec.gate.interleaved, spec.gate.limit, spec.gate.sharpness,
                spec.weights_input);
    if (spec.dense) add(*spec.dense);
  }

  void add(const NgramSpec& spec) {
    add_numbers(spec.length, spec.heads, spec.end_token);
    for (const auto* numbers : {&spec.multipliers, &spec.sizes, &spec.offsets}) {
      state_ = hash_bytes(std::as_bytes(std::span(*numbers)), state_);
    }
  }

  void add(const DenseFeedForwardSpec& spec) { add_numbers(spec.function); }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

}  // namespace

bool has_experts(const ModelSpec& spec) {
  return std::ranges::any_of(spec.blocks, [](const BlockSpec& block) {
    return std::holds_alternative<ExpertsSpec>(block.feed_forward);
  });
}

std::uint64_t spec_fingerprint(const ModelSpec& spec) {
  Hasher hasher;
  hasher.add_numbers(spec.max_positions, spec.tied_head, spec.norm.epsilon);
  for (const std::vector<float>& frequencies : spec.rope_frequencies) hasher.add(frequencies);
  for (const BlockSpec& block : spec.blocks) {
    std::visit([&](const auto& mixer) { hasher.add(mixer); }, block.mixer);
    std::visit([&](const auto& layer) { hasher.add(layer); }, block.feed_forward);
    if (block.ngrams) hasher.add(*block.ngrams);
  }
  hasher.add_if_set("norm offset", spec.norm.offset);
  hasher.add_if_set("embedding scale", spec.embedding_scale, 1);
  hasher.add_if_set("logit cap", spec.logit_soft_cap);
  if (spec.per_layer_input.width > 0) hasher.add_numbers(spec.per_layer_input.function);
  if (spec.long_rope.trained_length > 0) {
    hasher.add_numbers(spec.long_rope.trained_length);
    hasher.add(spec.long_rope.frequencies);
  }
  return hasher.value();
}

}  // namespace graft
