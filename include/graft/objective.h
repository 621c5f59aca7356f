#pragma once

#include <vector>

namespace graft {

/// For each row, a value for each of its trained tokens.
using RowValues = std::vector<std::vector<float>>;

/// A loss. The model gives log-probabilities and takes their gradient back, and an objective turns
/// the first into the second.
class Objective {
 public:
  virtual ~Objective() = default;

  /// Gives the loss of a whole batch. `gradient` has the shape of `logprobs`, and holds zeros.
  virtual double loss(const RowValues& logprobs, RowValues& gradient) const = 0;

  /// Whether the gradient is the same for any log-probabilities. It is then asked for beforehand,
  /// with zeros. Otherwise a batch of several micro-batches takes one more forward pass.
  virtual bool is_linear() const { return false; }
};

/// Supervised fine-tuning: the mean of the negative log-probabilities over all trained tokens.
class CrossEntropy final : public Objective {
 public:
  double loss(const RowValues& logprobs, RowValues& gradient) const override;
  bool is_linear() const override { return true; }
};

struct LossResult {
  double loss = 0;
  RowValues logprobs;
};

}  // namespace graft
