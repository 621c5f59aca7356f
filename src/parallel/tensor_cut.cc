#include "parallel/tensor_cut.h"

#include <algorithm>

#include "platform/error.h"

namespace graft {
namespace {

AxisRuns or_all(const AxisRuns& runs, Index size) {
  return runs.empty() ? AxisRuns{{{0, size}}} : runs;
}

}  // namespace

Index TensorCut::whole_row(Index row) const {
  const Index each = total_count(rows);
  const Index start = (matrices.first + row / each) * matrix_rows;
  row %= each;
  for (const AxisRun& run : rows) {
    if (row < run.count) return start + run.first + row;
    row -= run.count;
  }
  return start;
}

std::optional<Index> TensorCut::own_row(Index whole) const {
  if (!matrices.contains(whole / matrix_rows)) return std::nullopt;
  Index row = (whole / matrix_rows - matrices.first) * total_count(rows);
  for (const AxisRun& run : rows) {
    if (run.contains(whole % matrix_rows)) return row + whole % matrix_rows - run.first;
    row += run.count;
  }
  return std::nullopt;
}

void TensorCut::read(const LazyTensor& whole, Index first, std::span<float> values) const {
  if (values.empty()) return;
  const Range wanted{first, std::ssize(values)};
  const Index width = col_count();
  std::vector<float> decoded(whole.cols());
  for (Index row = first / width; row * width < wanted.end(); ++row) {
    whole.decode(whole_row(row), decoded);
    Index place = row * width;
    for (const AxisRun& run : cols) {
      if (const Range part = overlap({place, run.count}, wanted); part.count > 0) {
        std::copy_n(&decoded[run.first + part.first - place], part.count,
                    &values[part.first - first]);
      }
      place += run.count;
    }
  }
}

TensorCut cut_tensor(const ModuleSpec& module, const ModuleCut& cut, TensorPart part,
                     const Shape& shape, const RankGroup& group) {
  AxisRuns rows;
  AxisRuns cols;
  if (part == TensorPart::LoraA) {
    cols = cut.inputs;
  } else if (part == TensorPart::LoraB) {
    rows = cut.outputs;
  } else if (part == TensorPart::Bias ||
             (!module.is_matrix() && module.kind != ModuleKind::Convolution)) {
    cols = cut.outputs;
  } else {
    rows = module.stored_transposed ? cut.inputs : cut.outputs;
    cols = module.stored_transposed ? cut.outputs : cut.inputs;
  }
  const Index each = element_count(shape) / shape.back() / std::max<Index>(module.experts, 1);
  TensorCut result{each, module.experts > 0 ? cut.experts : Range{0, 1}, or_all(rows, each),
                   or_all(cols, shape.back())};
  if (part == TensorPart::Bias && !cut.inputs.empty() && group.rank > 0) result.matrices.count = 0;
  return result;
}

AxisRuns runs_by_holders(const TensorCut& cut, const Shape& shape, const RankGroup& group,
                         bool on_first_alone) {
  const auto is_whole = [](const AxisRuns& runs, Index size) {
    return runs.size() == 1 && runs[0].count == size;
  };
  if (is_whole(cut.rows, cut.matrix_rows) && is_whole(cut.cols, shape.back())) {
    return {{{0, cut.size()}, on_first_alone ? 1 : group.size}};
  }
  const auto has_copies = [](const AxisRuns& runs) {
    return std::ranges::any_of(runs, [](const AxisRun& run) { return run.copies > 1; });
  };
  const bool by_rows = has_copies(cut.rows);
  if (!by_rows && !has_copies(cut.cols)) return {{{0, cut.size()}}};
  ensure(cut.matrices.count == 1 && (by_rows || cut.row_count() == 1),
         "a key head's values to lie together");
  AxisRuns runs;
  for (const AxisRun& run : by_rows ? cut.rows : cut.cols) {
    const Index first = runs.empty() ? 0 : runs.back().end();
    runs.push_back({{first, run.count * (by_rows ? cut.col_count() : 1)}, run.copies});
  }
  return runs;
}

}  // namespace graft
