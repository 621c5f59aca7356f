#pragma once

#include <optional>
#include <vector>

#include "backend/host_sampler.h"
#include "backend/transfers.h"

namespace graft {

/// What the model predicts at one position.
class Prediction {
 public:
  /// What was drawn. Both throw Error if the logits are not numbers.
  TokenId token() const;
  TokenScores scores() const;

  /// Brings the row to the host, and waits. It lasts until the next is fetched.
  std::span<const float> fetch_logits() const;

 private:
  friend class Predictions;

  Prediction(Readback& fetched, const Matrix& logits, std::span<const float> result)
      : fetched_(fetched), logits_(logits), result_(result) {}

  Readback& fetched_;
  Matrix logits_;
  std::span<const float> result_;
};

/// Samples from a pass's logits on their device, so that only tokens and scores come to the host.
class Predictions {
 public:
  explicit Predictions(Backend& backend) : backend_(backend) {}

  /// Each row of the logits is added in turn, with what is to be drawn from it, if anything.
  void clear();
  void add(const std::optional<Draw>& draw);

  /// Waits for the device. `logits` must last as long as the predictions are read.
  void sample(const Matrix& logits);

  /// For each row in turn.
  Prediction next();

 private:
  Backend& backend_;
  std::vector<Draw> draws_;
  Index rows_ = 0;
  Matrix logits_;
  Buffer memory_;
  Index capacity_ = 0;
  Readback results_{backend_};
  Readback fetched_{backend_};
  Index result_columns_ = 0;
  Index next_row_ = 0;
  std::size_t next_draw_ = 0;
};

}  // namespace graft
