#include "train/checkpoints/tensor_pieces.h"

#include <algorithm>

#include "adapters/factors.h"
#include "base/json.h"
#include "platform/error.h"

namespace graft {
namespace {

Json as_json(const AxisRuns& runs) {
  Json list = Json::array();
  for (const AxisRun& run : runs) list.push_back({run.first, run.count});
  return list;
}

Range range_of(const Json& pair) { return {pair.at(0), pair.at(1)}; }

AxisRuns runs_of(const Json& list) {
  AxisRuns runs;
  for (const Json& pair : list) runs.push_back({range_of(pair)});
  return runs;
}

bool lies_within(Range range, Index size) {
  return range.first >= 0 && range.count > 0 && range.first <= size &&
         range.count <= size - range.first;
}

bool lie_within(const AxisRuns& runs, Index size) {
  Index end = 0;
  return !runs.empty() && std::ranges::all_of(runs, [&](const AxisRun& run) {
    return lies_within(run, size) && std::exchange(end, run.end()) <= run.first;
  });
}

bool fits(const PlacedPiece& piece, Index rows, Index cols) {
  const TensorCut& cut = piece.cut;
  return piece.values.type == DType::F32 && cut.matrix_rows > 0 &&
         lies_within(cut.matrices, rows / cut.matrix_rows) &&
         lie_within(cut.rows, cut.matrix_rows) && lie_within(cut.cols, cols) &&
         lies_within({piece.first, element_count(piece.values.shape)}, cut.size());
}

// Fills in what it has of one of the whole tensor's rows.
void read_row(const PlacedPiece& piece, Index whole_row, std::span<float> to) {
  const auto& [cut, first, values] = piece;
  const std::optional<Index> row = cut.own_row(whole_row);
  if (!row) return;
  Index place = *row * cut.col_count();
  for (const AxisRun& run : cut.cols) {
    const Range own = overlap({place, run.count}, {first, element_count(values.shape)});
    if (own.count > 0) {
      decode_values(DType::F32, &values.bytes[float_bytes(DType::F32, own.first - first)],
                    to.subspan(run.first + own.first - place, own.count));
    }
    place += run.count;
  }
}

}  // namespace

Json describe_piece(const TensorPiece& piece) {
  const TensorCut& cut = piece.tensor->cut;
  return {{"tensor", piece.tensor->whole->name},
          {"matrix_rows", cut.matrix_rows},
          {"matrices", {cut.matrices.first, cut.matrices.count}},
          {"rows", as_json(cut.rows)},
          {"cols", as_json(cut.cols)},
          {"first", piece.values.first}};
}

PlacedPiece::PlacedPiece(const Json& description, StoredTensor its_values)
    : cut{description.at("matrix_rows"), range_of(description.at("matrices")),
          runs_of(description.at("rows")), runs_of(description.at("cols"))},
      first(description.at("first")),
      values(std::move(its_values)) {}

LazyTensor join_pieces(const TrainedTensor& tensor, std::span<const PlacedPiece> pieces,
                       const std::string& source) {
  const Index cols = tensor.shape.back();
  Index missing = element_count(tensor.shape);
  for (const PlacedPiece& piece : pieces) {
    if (!fits(piece, element_count(tensor.shape) / cols, cols)) {
      fail_input("{}: a piece of '{}' does not fit it", source, tensor.name);
    }
    missing -= element_count(piece.values.shape);
  }
  if (missing != 0) fail_input("{}: the pieces of '{}' do not add up", source, tensor.name);
  if (pieces.size() == 1) return LazyTensor::of(reshaped(pieces.front().values, tensor.shape));
  const auto decode = [pieces, cols](Index first, std::span<float> values) {
    for (const PlacedPiece& piece : pieces) {
      for (Index row = 0; row * cols < std::ssize(values); ++row) {
        read_row(piece, first + row, values.subspan(row * cols, cols));
      }
    }
  };
  return {.shape = tensor.shape, .decode = decode};
}

}  // namespace graft
