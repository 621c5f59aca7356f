#pragma once

#include <cstdint>

#include "tensor/matrix.h"

namespace graft {

struct Parameter {
  Matrix value;
  /// f32, in the layout of `value`, and added to. Absent if the parameter is frozen.
  Matrix gradient;

  bool trains() const { return static_cast<bool>(gradient); }
  Parameter transposed() const { return {value.transposed(), gradient.transposed()}; }
};

/// The update scale * b a.
struct Lora {
  Parameter a;  // [rank, in]
  Parameter b;  // [out, rank]
  float scale = 1;

  explicit operator bool() const { return static_cast<bool>(a.value); }
  Index rank() const { return a.value.rows; }
  /// Its two factors train together or not at all.
  bool trains() const { return a.trains(); }
};

/// A module's parameters, in a backend's memory.
struct Module {
  /// [out, in] in either layout, also for an embedding, whose `in` is the ids. A norm's is
  /// [1, width] in f32.
  Parameter weight;
  /// Optional, [1, out] in f32.
  Parameter bias;
  Lora lora;
  /// Tells its dropout from other modules'.
  std::uint64_t key = 0;

  bool trains() const { return weight.trains() || bias.trains() || lora.trains(); }
};

}  // namespace graft
