#pragma once

// GEMMs work on 32-bit words along their summed axis: one f32, or two neighbouring bf16. That
// is all that tells the compute types apart, so both share each layout and loop.

#include <span>

#include "backend/cpu/isa.h"
#include "backend/operations.h"
#include "platform/arithmetic.h"

namespace graft::cpu {

inline constexpr Index kWordBytes = 4;

constexpr Index word_count(DType compute, Index depth) {
  return compute == DType::F32 ? depth : ceil_div(depth, 2);
}

/// A left operand. Its words are broadcast one by one, so any strides (in bytes) will do.
struct Words {
  const std::byte* data = nullptr;
  Index row_stride = 0;
  Index word_stride = 0;

  /// A row-major matrix of the compute type. If that is bf16, its width must be even.
  static Words rows_of(const Matrix& a) {
    return {a.data, float_bytes(a.type, a.row_stride), kWordBytes};
  }
};

/// A right operand: [panel][word][width], each panel holding `width` columns.
struct Panels {
  std::byte* data = nullptr;
  Index words = 0;
  Index width = 0;

  Index panel_bytes() const { return words * width * kWordBytes; }
  Index bytes(Index cols) const { return ceil_div(cols, width) * panel_bytes(); }

  /// A panel of the transpose of a matrix serves as that matrix on the left.
  Words as_left(Index panel = 0) const {
    return {data + panel * panel_bytes(), kWordBytes, width * kWordBytes};
  }
};

struct PackedTerm {
  Words a;
  Panels b;
};

/// out = alpha * sums + addend_scales[row] * addend + bias.
struct Epilogue {
  Matrix out;  // row-major, f32 or bf16
  float alpha = 1;
  Matrix addend;  // optional: as `out`, and may be that
  const float* addend_scales = nullptr;
  const float* bias = nullptr;
};

struct GemmKernels {
  /// The f32 values in one vector, and the most columns in one panel.
  Index lanes;
  Index widest_panel;

  /// Rounds and, if need be, transposes a float `b`. Pads with zeros to whole words and vectors.
  void (*pack)(const Matrix& b, const Panels& to);
  /// Every term's panels must be `panel_width(out.cols)` wide, or `widest_panel`. A single panel
  /// may have any width from that up.
  void (*multiply)(std::span<const PackedTerm> terms, const Epilogue& epilogue);
  /// sums += a b without packing, for a row-major `a` and a column-major `b`.
  void (*add_dots)(const Term& term, const Matrix& sums);
  void (*finish)(const Matrix& sums, const Epilogue& epilogue);
  /// Runs nothing but the multiply-add instruction, and gives the operations done.
  double (*spin)(Index rounds);

  Index panel_width(Index cols) const {
    return cols < widest_panel ? round_up(cols, lanes) : widest_panel;
  }
};

GemmKernels gemm_kernels(Isa isa, DType compute);

}  // namespace graft::cpu
