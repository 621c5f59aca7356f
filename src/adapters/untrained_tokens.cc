#include "adapters/untrained_tokens.h"

#include <algorithm>
#include <cmath>

#include "platform/arithmetic.h"

namespace graft {
namespace {

using HeadRow = std::vector<float>;

// Bounds the work on any vocabulary. The mean of this many rows is off by 3% of their spread.
constexpr Index kMaxSampledRows = 1024;

// As a fraction of the spread. <|im_end|> lies 0.02 from the spare rows in SmolLM2-135M, which
// never saw it, and 0.16 to 0.2 in the Instruct models.
constexpr double kTwinDistance = 0.08;

// Markers such as <think> and <tool_call> are often not flagged special, so that they are printed.
// <0x0A> is spelt like one, but stands for a byte.
bool is_marker_or_spare(const Tokenizer& tokenizer, TokenId id) {
  const std::string_view text = tokenizer.token(id);
  if (text.empty() || tokenizer.is_special(id)) return true;
  const bool bracketed = (text.starts_with('<') && text.ends_with('>')) ||
                         (text.starts_with('[') && text.ends_with(']'));
  return bracketed && tokenizer.token_bytes(id).size() > 2;
}

HeadRow read_head_row(const LazyTensor& head, Index id) {
  HeadRow row(head.cols());
  head.decode(id, row);
  return row;
}

// Stops once the sum reaches `limit`, which takes a few values for unrelated rows.
double squared_distance(const HeadRow& left, const HeadRow& right, double limit = INFINITY) {
  double sum = 0;
  for (std::size_t i = 0; i < left.size() && sum < limit; ++i) {
    const double difference = left[i] - right[i];
    sum += difference * difference;
  }
  return sum;
}

struct RowCloud {
  HeadRow mean;
  double spread = 0;
};

RowCloud sample_cloud(const LazyTensor& head) {
  std::vector<HeadRow> rows;
  for (Index id = 0; id < head.rows(); id += ceil_div(head.rows(), kMaxSampledRows)) {
    rows.push_back(read_head_row(head, id));
  }
  const auto count = static_cast<float>(rows.size());
  HeadRow mean(head.cols());
  for (const HeadRow& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) mean[i] += row[i] / count;
  }
  double sum = 0;
  for (const HeadRow& row : rows) sum += squared_distance(row, mean);
  return {mean, std::sqrt(sum / count)};
}

// Quantising moves near twins apart: values that differ by d round to different steps with
// probability d / step, which adds about d * step to their squared distance.
double squared_twin_distance(DType type) {
  if (!is_quantized(type)) return kTwinDistance * kTwinDistance;
  constexpr Index kValues = 256;
  // A block's codes span about this many standard deviations.
  constexpr double kCodeRange = 8;
  const double bits = 8.0 * static_cast<double>(storage_bytes(type, kValues)) / kValues;
  return kTwinDistance * (kTwinDistance + kCodeRange / std::exp2(bits));
}

}  // namespace

UntrainedTokens find_untrained_tokens(const LazyTensor& head, const Tokenizer& tokenizer) {
  std::vector<TokenId> candidates;
  for (TokenId id = 0; id < head.rows(); ++id) {
    if (is_marker_or_spare(tokenizer, id)) candidates.push_back(id);
  }
  const RowCloud cloud = sample_cloud(head);
  if (candidates.empty() || !std::isfinite(cloud.spread)) return {};

  // transformers starts an added token's row at the mean, and others start it at zero.
  constexpr TokenId kNobody = -1;
  std::vector<std::pair<TokenId, HeadRow>> others = {{kNobody, cloud.mean},
                                                     {kNobody, HeadRow(head.cols())}};
  const Index count = std::ssize(candidates);
  for (Index i = 0; i < count; i += ceil_div(count, kMaxSampledRows)) {
    others.emplace_back(candidates[i], read_head_row(head, candidates[i]));
  }
  const double limit = squared_twin_distance(head.type) * cloud.spread * cloud.spread;
  UntrainedTokens untrained{.spread = cloud.spread};
  for (const TokenId id : candidates) {
    const HeadRow row = read_head_row(head, id);
    const auto is_twin = [&](const auto& other) {
      return other.first != id && squared_distance(row, other.second, limit) < limit;
    };
    if (std::ranges::any_of(others, is_twin)) untrained.ids.push_back(id);
  }
  return untrained;
}

}  // namespace graft
