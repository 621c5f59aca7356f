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

/// How finely work is best cut.
struct Grain {
  /// From this many tokens on, a pass is as quick for each as a larger one.
  Index pass_tokens;
  /// The logits of this many ids exist at once.
  Index vocabulary_slice;
  /// Whether operations take what workspace.h says.
  bool has_workspace = false;
};

/// Each pass packs the weights anew. From these sizes on that is little beside the products, which
/// in bf16 take half the time. A slice's logits for a thousand tokens stay in the last-level cache.
inline constexpr Grain kCpuGrain{512, 1536};
inline constexpr Grain kCpuBf16Grain{1024, 1536};
/// Enough tiles for a few rounds over all multiprocessors.
inline constexpr Grain kGpuGrain{8192, 8192, true};

/// A device, with its memory and its operations. Shapes are checked above this interface, and
/// operations take effect in the order of their calls, perhaps after the calls return. One thread
/// uses a backend at a time, but any may allocate, share, view and free.
class Backend {
 public:
  virtual ~Backend() = default;

  /// For people: "cpu (avx512-bf16, 2 threads)".
  virtual std::string description() const = 0;

  /// The type of activations and of the products' inputs: F32 or BF16.
  virtual DType compute_type() const = 0;

  /// The type of attention's cached keys and values: the compute type, or BF16.
  virtual DType cache_type() const { return compute_type(); }

  const Grain& grain() const { return grain_; }
  /// Also for planning, where a CPU's backend stands for a GPU.
  void set_grain(const Grain& grain) { grain_ = grain; }

  /// What could still be allocated.
  virtual Index free_memory() const = 0;

  /// Null if its memory is the host's.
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
  virtual Buffer share(std::span<const std::byte> bytes) = 0;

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
  virtual void run(const FinishLoss& op) = 0;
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
  Grain grain_ = kCpuGrain;
  Profile* profile_ = nullptr;
};

}  // namespace graft
