#pragma once

#include <span>

#include "backend/cpu/isa.h"
#include "tensor/matrix.h"

namespace graft {

/// values[rows, cols] += left[rows, rank] * right[rank, cols], all row-major. Every instruction set
/// gives the same bits, however the rows are cut.
void add_rank_update(std::span<const float> left, std::span<const float> right, Index rank,
                     std::span<float> values, Isa isa);

}  // namespace graft
