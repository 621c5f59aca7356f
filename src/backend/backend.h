#pragma once

#include <span>
#include <string>

#include "backend/operations.h"
#include "tensor/buffer.h"

namespace graft {

class ExpertOperations;
class Profile;
class RecurrentOperations;
class SamplingOperations;
class SelectionOperations;
class StreamOperations;
class Transfers;

/// What the layers above may know of a device.
struct DeviceCaps {
  /// Tuning parameters: from this many tokens on, a larger micro-batch is no faster for each token.
  Index micro_batch_tokens = 0;
  /// The logits of this many ids exist at once.
  Index vocabulary_slice = 0;
  /// Its memory is not the host's, so weights are copied there and `transfers` reach it.
  bool has_own_memory = false;
  /// Its operations take what workspace.h says.
  bool has_workspace = false;
};

/// Each forward pass packs the weights anew. From these sizes on that is little beside the matmuls,
/// which in bf16 take half the time. A slice's logits for a thousand tokens stay in the last-level
/// cache.
inline constexpr DeviceCaps kCpuCaps{512, 1536};
inline constexpr DeviceCaps kCpuBf16Caps{1024, 1536};
/// Enough tiles for a few rounds over all multiprocessors.
inline constexpr DeviceCaps kGpuCaps{8192, 8192, true, true};

/// A device, with its memory and its operations. Shapes are checked above this interface, and
/// operations take effect in the order of their calls, perhaps after the calls return. One thread
/// uses a backend at a time, but any may allocate, upload, view and free.
class Backend {
 public:
  virtual ~Backend() = default;

  /// For people: "cpu (avx512-bf16, 2 threads)".
  virtual std::string description() const = 0;

  /// The type of activations and of the GEMMs' inputs: F32 or BF16.
  virtual DType compute_type() const = 0;

  /// The type of attention's cached keys and values: the compute type, or BF16.
  virtual DType cache_type() const { return compute_type(); }

  const DeviceCaps& caps() const { return caps_; }
  /// Also for planning, where a CPU's backend stands for a GPU.
  void set_caps(const DeviceCaps& caps) { caps_ = caps; }

  /// A backend that rounds activations to int8 for quantised weights does so only while this is
  /// set, which is for passes that generate or evaluate. No gradient is taken through that
  /// rounding.
  bool allows_int8_dots = true;

  /// What could still be allocated.
  virtual Index free_memory() const = 0;

  /// Null unless it `has_own_memory`.
  virtual Transfers* transfers() { return nullptr; }

  /// The operations from here to the next transfer are likely those of an earlier time, with other
  /// lists. A device that pays for each launch can then replay them as one.
  virtual void expect_repeat() {}

  /// Waits until the operations called so far have run.
  virtual void finish() {}

  /// Where callers of `run_profiled` add up their operations' times. Null for nowhere.
  Profile* profile() const { return profile_; }
  void set_profile(Profile* profile) { profile_ = profile; }

  /// Zeroed memory.
  virtual Buffer allocate(Index bytes) = 0;

  /// Makes host bytes readable by operations, without a copy where the device can. They must
  /// outlive the result.
  virtual Buffer upload(std::span<const std::byte> bytes) = 0;

  /// The bytes of a dense matrix in host memory, without a copy where the device can. They may
  /// change with the matrix.
  virtual Buffer view(const Matrix& matrix) = 0;

  /// Move the values of a dense f32 matrix.
  virtual void upload(std::span<const float> from, const Matrix& to) = 0;
  virtual void download(const Matrix& from, std::span<float> to) = 0;

  virtual void run(const Matmul& op) = 0;
  virtual void run(const LowRankUpdates& op) = 0;
  virtual void run(const Copy& op) = 0;
  virtual void run(const Fill& op) = 0;
  virtual void run(const ColumnSums& op) = 0;
  virtual void run(const Norm& op) = 0;
  virtual void run(const NormBackward& op) = 0;
  virtual void run(const RopeTable& op) = 0;
  virtual void run(const Rope& op) = 0;
  virtual void run(const Attention& op) = 0;
  virtual void run(const AttentionBackward& op) = 0;
  virtual void run(const Activation& op) = 0;
  virtual void run(const ActivationBackward& op) = 0;
  virtual void run(const Dropout& op) = 0;
  virtual void run(const FoldLogits& op) = 0;
  virtual void run(const FinishLogprobs& op) = 0;
  virtual void run(const LogitGradient& op) = 0;
  virtual void run(const SumSquares& op) = 0;
  virtual void run(const Update& op) = 0;

  /// The operations that only some models or tasks need, each group with a header of its own.
  virtual ExpertOperations& experts() = 0;
  virtual RecurrentOperations& recurrence() = 0;
  virtual SamplingOperations& sampling() = 0;
  virtual SelectionOperations& selection() = 0;
  virtual StreamOperations& streams() = 0;

  /// Such an operation names its group: `static constexpr auto kGroup = &Backend::experts`.
  template <class Op>
    requires requires { Op::kGroup; }
  void run(const Op& op) {
    (this->*Op::kGroup)().run(op);
  }

 private:
  DeviceCaps caps_ = kCpuCaps;
  Profile* profile_ = nullptr;
};

}  // namespace graft
