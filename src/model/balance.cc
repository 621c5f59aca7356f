#include "model/balance.h"

#include <numeric>

namespace graft {
namespace {

struct Routers {
  Index experts = 0;
  Index layers = 0;

  // Turns dot(counts, summed probabilities) / tokens into the loss times the tokens.
  double factor() const {
    return static_cast<double>(experts) / static_cast<double>(layers * layers);
  }
};

Routers count_routers(const ModelSpec& spec) {
  Routers routers;
  for (const BlockSpec& block : spec.blocks) {
    const auto* layer = std::get_if<ExpertsSpec>(&block.feed_forward);
    if (layer == nullptr) continue;
    ensure(routers.layers++ == 0 || routers.experts == layer->routing.experts,
           "as many experts in each layer, for the balancing loss");
    routers.experts = layer->routing.experts;
  }
  ensure(routers.layers > 0, "experts, for the balancing loss");
  return routers;
}

}  // namespace

RouterTraining start_routers(Pass& pass, const ModelSpec& spec, MoeCombineGradientStrategy strategy,
                             float balance_scale) {
  if (balance_scale == 0) return {strategy};
  const Routers routers = count_routers(spec);
  const auto zeros = [&] {
    const Matrix sums =
        pass.scratch.take(DType::F32, std::ssize(pass.batch.spans), routers.experts);
    pass.run(Fill{sums, 0});
    return sums;
  };
  return {strategy, zeros(), zeros(), static_cast<float>(balance_scale * routers.factor())};
}

double read_balance_loss(const RouterTraining& routers, const ModelSpec& spec, const Batch& batch,
                         Backend& backend, std::vector<float>& host) {
  const Index size = routers.counts.size();
  host.resize(2 * size);
  backend.download(routers.counts, std::span(host).first(size));
  backend.download(routers.probabilities, std::span(host).last(size));
  double total = 0;
  const float* counts = host.data();
  for (const Span& span : batch.spans) {
    const float* end = counts + routers.counts.cols;
    total += std::inner_product(counts, end, counts + size, 0.0) / static_cast<double>(span.length);
    counts = end;
  }
  return total * count_routers(spec).factor();
}

}  // namespace graft
