#include "backend/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/reference/loops.h"

namespace graft::reference {
namespace {

/// `ids` has the most likely first.
TokenId draw_token(const std::vector<double>& logits, std::vector<TokenId> ids, const Draw& draw) {
  const DrawOptions& options = draw.options;
  if (draw.given != Draw::kNoToken) return draw.given;
  if (options.temperature == 0) return ids[0];
  const auto weight = [&, max_logit = logits[ids[0]]](TokenId id) {
    return std::exp((logits[id] - max_logit) / options.temperature);
  };
  const auto place_of = [&](double share) {
    double left = 0;
    for (const TokenId id : ids) left += share * weight(id);
    std::size_t place = 0;
    while (place + 1 < ids.size() && (left -= weight(ids[place])) > 0) ++place;
    return place;
  };
  if (options.top_k > 0 && options.top_k < std::ssize(ids)) {
    const double min_logit = logits[ids[options.top_k - 1]];
    std::erase_if(ids, [&](TokenId id) { return logits[id] < min_logit; });
  }
  if (options.top_p < 1) ids.resize(place_of(options.top_p) + 1);
  std::erase_if(ids, [&](TokenId id) { return weight(id) == 0 || weight(id) < options.min_p; });
  if (options.top_p == 1) std::ranges::sort(ids);
  return ids[place_of(draw.uniform)];
}

void sample_row(const Sample& op, Index index) {
  const Draw& draw = op.draws[index];
  std::vector<double> logits(op.logits.cols);
  for (Index id = 0; id < op.logits.cols; ++id) logits[id] = get(op.logits, draw.row, id);
  const double max_logit = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - max_logit);
  if (std::isnan(total)) return set(op.results, index, 0, Draw::kNoToken);

  std::vector<TokenId> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater(), [&](TokenId id) { return logits[id]; });
  ids.insert(ids.begin(), draw_token(logits, ids, draw));
  for (Index col = 0; col < Sample::columns_for(draw.best_count); ++col) {
    const TokenId id = ids[col / 2];
    set(op.results, index, col, col % 2 == 0 ? id : logits[id] - max_logit - std::log(total));
  }
}

class SamplingLoops final : public SamplingOperations {
 public:
  void run(const Sample& op) override {
    for (Index i = 0; i < op.results.rows; ++i) sample_row(op, i);
  }
};

}  // namespace

std::shared_ptr<SamplingOperations> make_sampling() { return std::make_shared<SamplingLoops>(); }

}  // namespace graft::reference
