#include "backend/sampling.h"

#include "backend/shapes.h"
#include "platform/error.h"

namespace graft {

void check(const Sample& op, DType /*compute*/) {
  constexpr Index kMaxExactIds = Index{1} << 24;
  const Index vocabulary = op.logits.cols;
  ensure(shapes::is(op.logits, DType::F32) && vocabulary > 0 && vocabulary <= kMaxExactIds,
         "f32 logits, with ids that f32 can hold");
  ensure(shapes::is(op.results, DType::F32) && op.results.rows == std::ssize(op.draws),
         "a row of f32 results for each draw");
  for (const Draw& draw : op.draws) {
    ensure(draw.row >= 0 && draw.row < op.logits.rows, "a row of logits for each draw");
    ensure(draw.given >= Draw::kNoToken && draw.given < vocabulary,
           "a given token to have a logit");
    ensure(draw.best_count >= Draw::kUnscored && draw.best_count <= vocabulary &&
               Sample::columns_for(draw.best_count) <= op.results.cols,
           "tokens and room for the top tokens that are wanted");
    ensure(draw.uniform >= 0 && draw.uniform < 1, "a draw from 0 to below 1");
    const DrawOptions& options = draw.options;
    ensure(options.temperature >= 0 && options.top_k >= 0 && options.top_p > 0 &&
               options.top_p <= 1 && options.min_p >= 0 && options.min_p <= 1,
           "sampling options within their ranges");
  }
}

}  // namespace graft
