#pragma once

#include <sys/mman.h>

#include <algorithm>

#include "backend/transfers.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft::testing {

/// A device of limited memory that the host cannot touch: it is unreadable except during an
/// operation. It refuses operands that lie outside it. Another backend does the arithmetic.
class SeparateMemoryBackend final : public Backend, private Transfers {
 public:
  SeparateMemoryBackend(Backend& arithmetic, Index capacity)
      : arithmetic_(arithmetic), capacity_(capacity), memory_(allocate_host(kAddresses)) {
    ::mprotect(memory_.get(), kAddresses, PROT_NONE);
    set_caps({kCpuCaps.micro_batch_tokens, kCpuCaps.vocabulary_slice, true});
  }

  std::string description() const override { return "a separate memory"; }
  DType compute_type() const override { return arithmetic_.compute_type(); }

  Index free_memory() const override { return capacity_ - used_; }

  Transfers* transfers() override { return this; }

  Buffer allocate(Index bytes) override {
    if (used_ + bytes > capacity_) fail("the device is out of memory");
    used_ += bytes;
    // No address is used twice, so all memory starts as zeros.
    const Index start = std::exchange(end_, end_ + round_up(bytes + 1, 4096));
    ensure(end_ <= kAddresses, "addresses for all allocations");
    return {memory_.get() + start, [this, bytes](std::byte* /*data*/) { used_ -= bytes; }};
  }

  Buffer upload(std::span<const std::byte> bytes) override {
    Buffer copy = allocate(std::ssize(bytes));
    unlocked([&] { std::ranges::copy(bytes, copy.get()); });
    return copy;
  }

  Buffer view(const Matrix& matrix) override {
    const Index bytes = storage_bytes(matrix.type, matrix.size());
    Buffer copy = allocate_host(bytes);
    unlocked([&] { std::copy_n(matrix.data, bytes, copy.get()); });
    return copy;
  }

  void upload(std::span<const float> from, const Matrix& to) override {
    require_here({to});
    unlocked([&] { arithmetic_.upload(from, to); });
  }

  void download(const Matrix& from, std::span<float> to) override {
    require_here({from});
    unlocked([&] { arithmetic_.download(from, to); });
  }

  void run(const Matmul& op) override {
    for (const Gemm& gemm : op.gemms) {
      for (const auto& [a, b, low_precision] : gemm.terms())
        require_here({a, b, gemm.out, gemm.bias});
    }
    pass_on(op, {});
  }
  void run(const LowRankUpdates& op) override { pass_on(op, {}); }
  void run(const Copy& op) override { pass_on(op, {op.from, op.to}); }
  void run(const Fill& op) override { pass_on(op, {op.to}); }
  void run(const ColumnSums& op) override { pass_on(op, {op.sums}); }
  void run(const Norm& op) override { pass_on(op, {op.weight, op.bias}); }
  void run(const NormBackward& op) override { pass_on(op, {op.weight, op.dweight, op.dbias}); }
  void run(const RopeTable& op) override { pass_on(op, {}); }
  void run(const Rope& op) override { pass_on(op, {}); }
  void run(const Attention& op) override { pass_on(op, {op.sinks}); }
  void run(const AttentionBackward& op) override { pass_on(op, {op.dsinks}); }
  void run(const Activation& op) override { pass_on(op, {}); }
  void run(const ActivationBackward& op) override { pass_on(op, {}); }
  void run(const Dropout& op) override { pass_on(op, {}); }
  void run(const FoldLogits& op) override { pass_on(op, {}); }
  void run(const FinishLogprobs& op) override { pass_on(op, {}); }
  void run(const LogitGradient& op) override { pass_on(op, {}); }
  void run(const SumSquares& op) override { pass_on(op, {op.values}); }
  void run(const Update& op) override { pass_on(op, {op.weights, op.first_moment}); }

  // The memory stays open until the next operation of another kind has run.
  ExpertOperations& experts() override { return opened().experts(); }
  RecurrentOperations& recurrence() override { return opened().recurrence(); }
  SamplingOperations& sampling() override { return opened().sampling(); }
  SelectionOperations& selection() override { return opened().selection(); }
  StreamOperations& streams() override { return opened().streams(); }

 private:
  static constexpr Index kAddresses = Index{1} << 28;

  Buffer allocate_pinned(Index bytes) override { return allocate_host(bytes); }
  Ticket start_upload(std::span<const std::byte> from, std::byte* to) override {
    unlocked([&] { std::ranges::copy(from, to); });
    return 0;
  }
  Ticket start_download(const std::byte* from, std::span<std::byte> to) override {
    return start_upload({from, to.size()}, to.data());
  }
  void hold_operations_for(Ticket /*ticket*/) override {}
  void wait(Ticket /*ticket*/) override {}

  void require_here(std::initializer_list<Matrix> operands) const {
    for (const Matrix& matrix : operands) {
      ensure(!matrix || (matrix.data >= memory_.get() && matrix.data < memory_.get() + end_),
             "an operand to lie on the device");
    }
  }

  Backend& opened() {
    ::mprotect(memory_.get(), end_, PROT_READ | PROT_WRITE);
    return arithmetic_;
  }

  template <class Work>
  void unlocked(const Work& work) {
    opened();
    work();
    ::mprotect(memory_.get(), end_, PROT_NONE);
  }

  template <class Op>
  void pass_on(const Op& op, std::initializer_list<Matrix> operands) {
    require_here(operands);
    unlocked([&] { arithmetic_.run(op); });
  }

  Backend& arithmetic_;
  Index capacity_;
  Buffer memory_;
  Index end_ = 0;
  Index used_ = 0;
};

}  // namespace graft::testing
