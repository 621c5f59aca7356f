#include "export/rank_update.h"

#include <array>

namespace graft {
namespace {

struct UpdateOperands {
  const float* left;
  const float* right;
  float* values;
  Index rows;
  Index cols;
  Index rank;
};

// The sums stay in registers, and join the weight once, so that it is rounded once.
template <Index Width>
[[gnu::always_inline]] inline Index add_columns(const UpdateOperands& update, Index first) {
  for (; first + Width <= update.cols; first += Width) {
    for (Index row = 0; row < update.rows; ++row) {
      std::array<float, Width> sums{};
      for (Index k = 0; k < update.rank; ++k) {
        const float factor = update.left[row * update.rank + k];
        const float* right = update.right + k * update.cols + first;
        for (Index i = 0; i < Width; ++i) sums[i] += factor * right[i];
      }
      float* values = update.values + row * update.cols + first;
      for (Index i = 0; i < Width; ++i) values[i] += sums[i];
    }
  }
  return first;
}

template <Index Width>
[[gnu::always_inline]] inline void add_all(const UpdateOperands& update) {
  add_columns<1>(update, add_columns<Width>(update, 0));
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void add_with_avx2(const UpdateOperands& update) { add_all<64>(update); }
#endif

}  // namespace

void add_rank_update(std::span<const float> left, std::span<const float> right, Index rank,
                     std::span<float> values, [[maybe_unused]] Isa isa) {
  const Index cols = std::ssize(right) / rank;
  const UpdateOperands update{left.data(), right.data(), values.data(), std::ssize(left) / rank,
                              cols,        rank};
#ifdef __x86_64__
  if (uses_any(isa, kAvx2)) return add_with_avx2(update);
#endif
  add_all<32>(update);
}

}  // namespace graft
