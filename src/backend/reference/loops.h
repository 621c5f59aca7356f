#pragma once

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

class Loops final : public HostBackend {
 public:
  using HostBackend::HostBackend;

  std::string description() const override { return "reference"; }

  // linear.cc
  void run(const Matmul& op) override;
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
  void run(const FinishLoss& op) override;
  void run(const LogitGradient& op) override;
  // update.cc
  void run(const SumSquares& op) override;
  void run(const Update& op) override;
};

}  // namespace graft::reference
