#include "ops/branches.h"

#include <array>

namespace graft {

Matrix Branches::gather(Pass& pass, const Matrix& x) const {
  const Matrix gathered = take(pass, x.cols);
  pass.run(Copy{.from = x, .to = gathered, .from_rows = sources});
  return gathered;
}

void Branches::keep_own(Pass& pass, const Matrix& gathered, const Matrix& to) const {
  for (const Span& span : spans) {
    pass.run(Copy{gathered.row_range(span.first_key_row() + span.past, span.length),
                  own(to).row_range(span.begin, span.length)});
  }
}

Matrix Branches::spread_own(Pass& pass, const Matrix& gradient) const {
  const Matrix gathered = gather(pass, gradient);
  for (const Span& span : spans) {
    const Matrix past = gathered.row_range(span.first_key_row(), span.past);
    if (span.past > 0) pass.run(Copy{.from = past, .to = past, .scale = 0});
  }
  return gathered;
}

void for_branches(Pass& pass, FunctionRef<void(const Branches&)> body) {
  const Batch& batch = pass.batch;
  std::array<Span, 64> spans;
  std::array<Span, spans.size()> sequences;
  Indices sources = batch.sequence_rows;
  for (std::span<const Span> left = batch.spans; !left.empty();) {
    Range rows{left.front().begin, 0};
    Index gathered = 0;
    std::size_t count = 0;
    for (; count < std::min(spans.size(), left.size()); ++count) {
      const Span& span = left[count];
      const Index whole = span.past + span.length;
      if (count > 0 && gathered + whole > batch.size()) break;
      spans[count] = {.begin = rows.count,
                      .length = span.length,
                      .past = span.past,
                      .earlier_pasts = gathered - rows.count};
      sequences[count] = {gathered, whole};
      rows.count += span.length;
      gathered += whole;
    }
    const ArenaScope temporaries(pass.scratch);
    body({rows, std::span(spans).first(count), std::span(sequences).first(count),
          sources.first(gathered)});
    left = left.subspan(count);
    sources = sources.subspan(gathered);
  }
}

GatheredGradient::GatheredGradient(Pass& pass, const Matrix& gradient) : gradient_(gradient) {
  if (!gradient) return;
  sums_ = pass.scratch.take(DType::F32, gradient.rows, gradient.cols);
  pass.run(Fill{sums_, 0});
}

void GatheredGradient::add(Pass& pass, const Branches& branches, const Matrix& gathered) const {
  if (sums_)
    pass.run(Copy{.from = gathered, .to = sums_, .to_rows = branches.sources, .accumulate = true});
}

void GatheredGradient::finish(Pass& pass) const {
  if (sums_) pass.run(Copy{sums_, gradient_});
}

}  // namespace graft
