#pragma once

#include <cstdint>

#include <span>

#include "base/range.h"
#include "tensor/matrix.h"

namespace graft {

/// The update scale * b a. Experts have theirs one below the other, in both factors.
struct Lora {
  Parameter a;  // [rank, in]
  Parameter b;  // [out, rank]
  float scale = 1;
  /// It lies in a server's slot, padded as LowRankUpdate needs it, and does not train.
  bool in_slot = false;

  explicit operator bool() const { return static_cast<bool>(a.value); }
  Index rank() const { return b.value.cols; }
  /// Its two factors train together or not at all, except that a head's B may stay fixed.
  bool trains() const { return a.trains(); }
};

/// A module's parameters, in a backend's memory. Its LoRA comes with the batch's segments.
struct Module {
  /// [out, in] in either layout, also for an embedding, whose `in` is the ids. A vector is
  /// [1, width] in f32, and a convolution [channels, taps] in f32. Absent if there are `parts`.
  Parameter weight;
  /// Optional, [1 or experts, out] in f32.
  Parameter bias;
  /// Its number in the model, by which it finds its dropout and its LoRA.
  std::uint64_t key = 0;
  /// The weight in equal or unequal runs of its outputs: one or two for each expert, or two for a
  /// linear layer that its file splits. A sharded embedding's are runs of its ids instead. They
  /// train together or not at all.
  std::span<const Parameter> parts;
  /// If it has only some of the whole module's inputs: which, so that it finds their dropout.
  std::span<const Range> inputs;
  /// Other ranks train a part of it, so this one must follow them through the backward pass.
  bool trains_elsewhere = false;

  std::span<const Parameter> weights() const {
    return parts.empty() ? std::span(&weight, 1) : parts;
  }
  bool trains() const { return weights().front().trains() || bias.trains() || trains_elsewhere; }
};

}  // namespace graft
