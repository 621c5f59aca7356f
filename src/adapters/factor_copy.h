#pragma once

#include "tensor/matrix.h"

// The passes that a load makes over an adapter's values, at the speed of memory.
namespace graft {

/// Consecutive values of a factor, from number `first` on. They are of a float type.
struct FactorPart {
  DType type = DType::F32;
  std::span<const std::byte> bytes;
  Index first = 0;
};

/// Not a number if any value is not.
float largest_magnitude(const FactorPart& part);

/// Where a factor goes: each `run` of its values at the next `stride`.
struct StridedRuns {
  std::byte* first = nullptr;
  /// F32 or BF16.
  DType type = DType::F32;
  Index run = 0;
  Index stride = 0;
};

/// Rounds to nearest even. The values are finite.
void copy_to_runs(const FactorPart& part, const StridedRuns& to);

}  // namespace graft
