#include "parallel/frozen_matrix.h"

#include <cstring>
#include <numeric>

#include "platform/arithmetic.h"

namespace graft {
namespace {

// As released, and as --quantize makes them.
constexpr Index kUsualFp8Tile = 128;
constexpr Index kUsualNf4Tile = 64;

Index columns_per_scale(const HeldMatrix& held) {
  const Scales* scales = held.is_as_stored() ? held.source.scales.get() : nullptr;
  switch (held.type) {
    case DType::FP4:
      return kFp4Tile;
    case DType::NF4:
      // Its tiles run on from row to row.
      return std::gcd(scales != nullptr ? scales->tile_cols : kUsualNf4Tile, held.cols());
    case DType::FP8:
      return scales != nullptr && scales->tile_cols < held.cols() ? scales->tile_cols
                                                                  : kUsualFp8Tile;
    default:
      return block_values(held.type);
  }
}

}  // namespace

FrozenMatrix::FrozenMatrix(HeldMatrix held, AxisRuns rows, const AxisRuns& cols)
    : held_(std::move(held)),
      cut_{.matrix_rows = held_.rows.count, .rows = std::move(rows), .cols = cols},
      used_cols_{0, total_count(cols)},
      type_(held_.type == DType::FP4 ? DType::MXFP4 : held_.type),
      block_(columns_per_scale(held_)) {
  choose_packing();
}

void FrozenMatrix::choose_packing() {
  const bool whole_blocks = std::ranges::all_of(cut_.cols, [this](const AxisRun& run) {
    return run.first % block_ == 0 && run.count % block_ == 0;
  });
  if (block_ % block_values(type_) != 0 || (cut_.cols.size() > 1 && !whole_blocks)) {
    // Rare, and exact.
    type_ = DType::F32;
    block_ = 1;
  } else if (!whole_blocks) {
    AxisRun& run = cut_.cols[0];
    used_cols_.first = run.first % block_;
    const Index end = std::min(round_up(run.end(), block_), held_.cols());
    run.first -= used_cols_.first;
    run.count = end - run.first;
  }
}

Index FrozenMatrix::row_bytes(int table) const {
  if (table == 0) return storage_bytes(type_, cut_.col_count());
  return tables() == 1 ? 0 : float_bytes(DType::F32, ceil_div(cut_.col_count(), block_));
}

bool FrozenMatrix::is_whole_rows() const {
  return cut_.rows.size() == 1 && used_cols_.count == held_.cols() &&
         (held_.is_as_stored() || rows() == held_.rows.count);
}

Index FrozenMatrix::unpacked_bytes() const {
  if (!held_.is_as_stored() || held_.source.bytes.empty()) return bytes();
  return ceil_div(total_bytes(held_.source), held_.source.row_count()) * rows();
}

void FrozenMatrix::fill(int table, Range rows, std::byte* to, ThreadPool& pool) const {
  constexpr Index kAligned = HeldMatrix::kAlignedRows;
  Index own_first = 0;
  for (const AxisRun& run : cut_.rows) {
    const Range own = overlap({own_first, run.count}, rows);
    const Range wanted{run.first + own.first - own_first, own.count};
    own_first += run.count;
    if (wanted.count == 0) continue;
    const Index first = wanted.first / kAligned * kAligned;
    const Index end = std::min(round_up(wanted.end(), kAligned), held_.rows.count);
    const QuantizedTensor taken = held_.take({first, end - first}, pool);
    pool.run(wanted.count, [&](Index row, int /*worker*/) {
      pack_row(table, taken.tensor, wanted.first - first + row, to + row * row_bytes(table));
    });
    to += wanted.count * row_bytes(table);
  }
}

void FrozenMatrix::pack_row(int table, const StoredTensor& from, Index row, std::byte* to) const {
  const Matrix matrix = from.matrix();
  if (table == 1) {
    for (const AxisRun& run : cut_.cols) {
      for (Index col = run.first; col < run.end(); col += block_, to += sizeof(float)) {
        Stretches stretch(*from.scales, matrix.position(row, col), 1);
        stretch.next();
        const float scale = stretch.scale();
        std::memcpy(to, &scale, sizeof scale);
      }
    }
    return;
  }
  const std::byte* whole = matrix.data + storage_bytes(from.type, matrix.position(row));
  std::vector<float> converted(from.type == type_ ? 0 : matrix.cols);
  if (from.type != type_) {
    auto* bytes = reinterpret_cast<std::byte*>(converted.data());
    type_ == DType::F32 ? from.decode_rows(row, converted) : repack_as_mxfp4(from, row, 1, bytes);
    whole = bytes;
  }
  for (const AxisRun& run : cut_.cols) {
    to = std::copy_n(whole + storage_bytes(type_, run.first), storage_bytes(type_, run.count), to);
  }
}

Matrix FrozenMatrix::view(std::byte* codes, const std::byte* factors) {
  Matrix packed = Matrix::dense(codes, type_, rows(), cut_.col_count());
  if (tables() == 2) {
    scales_ = {.row_length = packed.cols, .tile_cols = block_, .factors = factors};
    packed.scales = &scales_;
  }
  return packed.col_range(used_cols_.first, used_cols_.count);
}

}  // namespace graft
