#include "families/model_spec.h"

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
    add_if_set("neighbour pairs", spec.neighbour_pairs);
    add_if_set("RoPE magnitude", spec.rope_magnitude, 1);
    add_if_set("score cap", spec.soft_cap);
    add_if_set("value norm", spec.value_norm);
    add_if_set("keys as values", spec.keys_as_values);
    add_if_set("shared slot", spec.shared_slot, -1);
    add_if_set("reuses keys", spec.reuses_keys);
  }

  void add(const DenseFeedForwardSpec& spec) { add_numbers(spec.function); }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

}  // namespace

std::uint64_t spec_fingerprint(const ModelSpec& spec) {
  Hasher hasher;
  hasher.add_numbers(spec.max_positions, spec.tied_head, spec.norm.epsilon);
  for (const std::vector<float>& frequencies : spec.rope_frequencies) hasher.add(frequencies);
  for (const BlockSpec& block : spec.blocks) {
    std::visit([&](const auto& mixer) { hasher.add(mixer); }, block.mixer);
    std::visit([&](const auto& layer) { hasher.add(layer); }, block.feed_forward);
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
