#pragma once

// The pieces of LoRA that linear layers and the head share. With u = scale * dropout(x) A', a
// layer's output is x W' + u B'.

#include <array>

#include "ops/module.h"
#include "ops/pass.h"

namespace graft {

using TokenKeys = std::span<const std::uint64_t>;

/// Independent products, gathered to run as one operation.
class Gemms {
 public:
  Gemm& add(const Gemm& gemm) { return list_.at(count_++) = gemm; }

  void run(Pass& pass) {
    if (count_ > 0) pass.run(Matmul{std::span(list_).first(count_)});
    count_ = 0;
  }

 private:
  std::array<Gemm, 16> list_;
  std::size_t count_ = 0;
};

/// Dropout of the module's input, or of its gradient.
inline void drop_out(Pass& pass, const Matrix& from, const Matrix& to, const Module& module,
                     TokenKeys keys, bool accumulate) {
  const Range all{0, from.cols};
  Index col = 0;
  for (const Range& run : module.inputs.empty() ? std::span(&all, 1) : module.inputs) {
    pass.run(Dropout{from.col_range(col, run.count), to.col_range(col, run.count), keys, module.key,
                     pass.batch.dropout, accumulate, run.first});
    col += run.count;
  }
}

/// What A reads: `x`, or a copy of it in scratch memory after dropout.
inline Matrix lora_input(Pass& pass, const Matrix& x, const Module& module, TokenKeys keys) {
  if (pass.batch.dropout == 0) return x;
  const Matrix dropped = pass.scratch.take(pass.compute, x.rows, x.cols);
  drop_out(pass, x, dropped, module, keys, false);
  return dropped;
}

/// Gives u, which exists once `products` have run. Absent if the module has no LoRA.
inline Matrix lora_down(Pass& pass, const Matrix& x, const Module& module, TokenKeys keys,
                        Gemms& gemms) {
  if (!module.lora) return {};
  const Matrix u = pass.take(pass.compute, x.rows, module.lora.rank());
  const Matrix input = lora_input(pass, x, module, keys);
  gemms.add({.out = u, .alpha = module.lora.scale}).add(input, module.lora.a.value.transposed());
  return u;
}

/// dx += dropout(du A)
inline void add_lora_input_gradient(Pass& pass, const Matrix& du, const Module& module,
                                    TokenKeys keys, const Matrix& dx) {
  const ArenaScope scope(pass.scratch);
  const Matrix undropped = pass.scratch.take(pass.compute, dx.rows, dx.cols);
  pass.run(Gemm{.out = undropped}.add(du, module.lora.a.value));
  drop_out(pass, undropped, dx, module, keys, true);
}

/// gradient += left' right
inline Gemm weight_gradient(const Matrix& gradient, const Matrix& left, const Matrix& right) {
  return Gemm{.out = gradient, .accumulate = true}.add(left.transposed(), right);
}

/// The module's outputs from `first` on, as many as `out` has columns.
inline Gemm linear_gemm(const Matrix& x, const Matrix& u, const Module& module, const Matrix& out,
                        Index first = 0) {
  Gemm gemm{.out = out, .bias = module.bias.value.col_range(first, out.cols)};
  gemm.add(x, module.weight.value.row_range(first, out.cols).transposed());
  if (module.lora) gemm.add(u, module.lora.b.value.row_range(first, out.cols).transposed());
  return gemm;
}

}  // namespace graft
