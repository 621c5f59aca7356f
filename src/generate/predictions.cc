#include "generate/predictions.h"

#include <algorithm>
#include <cmath>

#include "platform/error.h"

namespace graft {

TokenId Prediction::token() const {
  ensure(!result_.empty(), "a token to have been drawn");
  const auto token = static_cast<TokenId>(result_[0]);
  if (token == Draw::kNoToken) fail_not_finite();
  return token;
}

TokenScores Prediction::scores() const {
  ensure(result_.size() > 1, "a token to have been scored");
  TokenScores scores{{token(), result_[1]}};
  for (std::size_t i = 2; i < result_.size(); i += 2) {
    scores.best.push_back({static_cast<TokenId>(result_[i]), result_[i + 1]});
  }
  return scores;
}

std::span<const float> Prediction::fetch_logits() const {
  fetched_.start(logits_);
  return fetched_.finish();
}

void Predictions::clear() {
  draws_.clear();
  rows_ = next_row_ = 0;
  next_draw_ = 0;
}

void Predictions::add(const std::optional<Draw>& draw) {
  if (draw) draws_.emplace_back(*draw).row = rows_;
  ++rows_;
}

void Predictions::sample(const Matrix& logits) {
  ensure(logits.rows == rows_, "a row of logits for each prediction");
  logits_ = logits;
  if (draws_.empty()) return backend_.finish();
  result_columns_ = 0;
  for (Draw& draw : draws_) {
    draw.best_count = std::min(draw.best_count, logits.cols);
    result_columns_ = std::max(result_columns_, Sample::columns_for(draw.best_count));
  }
  const Index count = std::ssize(draws_);
  if (count * result_columns_ > capacity_) {
    memory_ = backend_.allocate(float_bytes(DType::F32, 2 * count * result_columns_));
    capacity_ = 2 * count * result_columns_;
  }
  const Sample op{logits, draws_, Matrix::dense(memory_.get(), DType::F32, count, result_columns_)};
  check(op, backend_.compute_type());
  backend_.run(op);
  results_.start(op.results);
  results_.finish();
}

Prediction Predictions::next() {
  std::span<const float> result;
  if (next_draw_ < draws_.size() && draws_[next_draw_].row == next_row_) {
    result = results_.finish().subspan(next_draw_ * result_columns_,
                                       Sample::columns_for(draws_[next_draw_].best_count));
    ++next_draw_;
  }
  return {fetched_, logits_.row_range(next_row_++, 1), result};
}

}  // namespace graft
