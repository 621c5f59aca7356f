#include "train/optim/optimizer.h"

#include "backend/profile.h"

namespace graft {
namespace {

class AdamW final : public UpdateRule {
  std::vector<std::string> state_names() const override { return {"exp_avg", "exp_avg_sq"}; }

  void apply(Backend& backend, Update step, std::span<const Matrix> state) const override {
    step.first_moment = state[0];
    step.second_moment = state[1];
    run_profiled(backend, step);
  }
};

class Sgd final : public UpdateRule {
  std::vector<std::string> state_names() const override { return {}; }

  void apply(Backend& backend, Update step, std::span<const Matrix> /*state*/) const override {
    run_profiled(backend, step);
  }
};

}  // namespace

const UpdateRule& update_rule(Optimizer optimizer) {
  static const AdamW adamw;
  static const Sgd sgd;
  if (optimizer == Optimizer::Sgd) return sgd;
  return adamw;
}

}  // namespace graft
