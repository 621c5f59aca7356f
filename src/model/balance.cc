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

double balance_loss_of(std::span<const float> counts, std::span<const float> probabilities,
                       const ModelSpec& spec, const Batch& batch) {
  const Routers routers = count_routers(spec);
  double total = 0;
  for (Index i = 0; i < std::ssize(batch.spans); ++i) {
    const auto own = counts.subspan(i * routers.experts, routers.experts);
    total += std::inner_product(own.begin(), own.end(), &probabilities[i * routers.experts], 0.0) /
             static_cast<double>(batch.spans[i].length);
  }
  return total * routers.factor();
}

}  // namespace graft
