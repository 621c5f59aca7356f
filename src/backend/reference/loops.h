#pragma once

#include <memory>
#include <span>
#include <string>

#include "backend/host_backend.h"
#include "tensor/decode.h"

namespace graft::reference {

inline double get(const Matrix& m, Index row, Index col) {
  float value = 0;
  decode_run(m, m.position(row, col), std::span(&value, 1));
  return value;
}

/// The only place where the loops round.
inline void set(const Matrix& m, Index row, Index col, double value, bool accumulate = false) {
  const auto single = static_cast<float>(accumulate ? get(m, row, col) + value : value);
  encode_values(m.type, std::span(&single, 1), m.at(row, col));
}

std::shared_ptr<ExpertOperations> make_experts(DType compute);
std::shared_ptr<RecurrentOperations> make_recurrence(DType compute);
std::shared_ptr<SamplingOperations> make_sampling();
std::shared_ptr<SelectionOperations> make_selection(DType compute);
std::shared_ptr<StreamOperations> make_streams(DType compute);

class Loops final : public HostBackend {
 public:
  using HostBackend::HostBackend;

  std::string description() const override { return "reference"; }

  // linear.cc
  void run(const Matmul& op) override;
  void run(const LowRankUpdates& op) override;
  void run(const Copy& op) override;
  void run(const Fill& op) override;
  void run(const ColumnSums& op) override;
  // norm.cc
  void run(const Norm& op) override;
  void run(const NormBackward& op) override;
  // attention.cc
  void run(const RopeTable& op) override;
  void run(const Rope& op) override;
  void run(const Attention& op) override;
  void run(const AttentionBackward& op) override;
  // elementwise.cc
  void run(const Activation& op) override;
  void run(const ActivationBackward& op) override;
  void run(const Dropout& op) override;
  // loss.cc
  void run(const FoldLogits& op) override;
  void run(const FinishLogprobs& op) override;
  void run(const LogitGradient& op) override;
  // update.cc
  void run(const SumSquares& op) override;
  void run(const Update& op) override;

  ExpertOperations& experts() override { return *experts_; }
  RecurrentOperations& recurrence() override { return *recurrence_; }
  SamplingOperations& sampling() override { return *sampling_; }
  SelectionOperations& selection() override { return *selection_; }
  StreamOperations& streams() override { return *streams_; }

 private:
  std::shared_ptr<ExpertOperations> experts_ = make_experts(compute_type());
  std::shared_ptr<RecurrentOperations> recurrence_ = make_recurrence(compute_type());
  std::shared_ptr<SamplingOperations> sampling_ = make_sampling();
  std::shared_ptr<SelectionOperations> selection_ = make_selection(compute_type());
  std::shared_ptr<StreamOperations> streams_ = make_streams(compute_type());
};

}  // namespace graft::reference
