#include "backend/cpu/quantized_operands.h"

namespace graft::cpu {
namespace {

class DecodeBuffer {
 public:
  static constexpr Index kValues = 4096;
  static constexpr Index kMaxRows = 32;

  explicit DecodeBuffer(const Workers& workers) : kernels_(workers.quantized) {}

  /// How many rows of that length fit.
  static Index rows_of(Index cols) { return std::min(kMaxRows, kValues / round_up(cols, kPiece)); }

  /// `from` is row-major. The result lasts until the next call.
  Matrix decode(const Matrix& from) {
    const Index stride = round_up(from.cols, kPiece) + kPiece;
    const Matrix to =
        Matrix::dense(values_ + kPiece, DType::F32, from.rows, stride).col_range(0, from.cols);
    kernels_.decode(from, to);
    return to;
  }

  Matrix decode_columns(const Matrix& from) { return decode(from.transposed()).transposed(); }

 private:
  const QuantizedKernels& kernels_;
  alignas(64) float values_[kValues + (kMaxRows + 1) * kPiece];
};

}  // namespace

void pack_any(const Workers& workers, const Matrix& b, const Panels& to) {
  const GemmKernels& kernels = workers.kernels.gemm;
  if (!is_quantized(b.type)) return kernels.pack(b, to);
  DecodeBuffer buffer(workers);
  // The part of `to` for the values of `b` from (row, col) on.
  const auto from = [&](Index row, Index col) {
    const Index word = word_count(workers.kernels.compute, row);
    const Index words = (col / to.width * to.words + word) * to.width + col % to.width;
    return Panels{to.data + words * kWordBytes, to.words, to.width};
  };
  // A part is whole panels or one vector wide, and whole words deep.
  const Index width = b.row_major() ? 512 / to.width * to.width : kernels.lanes;
  for (Index col = 0; col < b.cols; col += width) {
    const Index cols = std::min(width, b.cols - col);
    const Index depth = b.row_major() ? DecodeBuffer::rows_of(cols) / 2 * 2 : 256;
    for (Index row = 0; row < b.rows; row += depth) {
      const Matrix part = b.block(row, std::min(depth, b.rows - row), col, cols);
      kernels.pack(b.row_major() ? buffer.decode(part) : buffer.decode_columns(part),
                   from(row, col));
    }
  }
}

void add_dots_any(const Workers& workers, const Term& term, const Matrix& sums) {
  const auto& [a, b, low_precision] = term;
  if (!is_quantized(b.type)) return workers.kernels.gemm.add_dots(term, sums);
  constexpr Index kColumns = 4;
  constexpr Index kDepth = DecodeBuffer::kValues / kColumns;
  DecodeBuffer buffer(workers);
  for (Index col = 0; col < b.cols; col += kColumns) {
    const Index cols = std::min(kColumns, b.cols - col);
    for (Index row = 0; row < b.rows; row += kDepth) {
      const Index depth = std::min(kDepth, b.rows - row);
      workers.kernels.gemm.add_dots(
          {a.col_range(row, depth), buffer.decode_columns(b.block(row, depth, col, cols))},
          sums.col_range(col, cols));
    }
  }
}

void blend_any(const Workers& workers, const Matrix& from, float scale, Row to, float keep) {
  const RowKernels& kernels = workers.kernels.row;
  if (!is_quantized(from.type)) return kernels.blend(row_of(from, 0), scale, to, keep, from.cols);
  DecodeBuffer buffer(workers);
  for (Index col = 0; col < from.cols; col += DecodeBuffer::kValues) {
    const Index cols = std::min(DecodeBuffer::kValues, from.cols - col);
    kernels.blend(row_of(buffer.decode(from.col_range(col, cols)), 0), scale,
                  {to.data + float_bytes(to.type, col), to.type}, keep, cols);
  }
}

}  // namespace graft::cpu
