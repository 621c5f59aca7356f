#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "export/merge.h"
#include "formats/tensor_writer.h"
#include "graft/export.h"

// The narrowest type that keeps a fine-tune. A small change to a weight is undone, or drowned, when
// the weight is rounded back to the type that it came in.
namespace graft {

/// A type keeps a fine-tune if it loses at most this fraction of the change.
inline constexpr double kMaxLost = 0.02;

struct TypeChoice {
  /// Empty if the base's own types keep the fine-tune.
  std::optional<DType> wider;
  /// What those would do to it, judged from a sample of rows.
  MergeRounding in_own_types;

  /// One line that says why the type is wider. `what` is written in it, such as "the model".
  std::string verdict(std::string_view what) const;
};

/// For a Hugging Face folder of `base` with the `tuned` modules, to be written in
/// `wider.value_or(base.float_type())`. Runtimes compute in a folder's type, so F16 is chosen only
/// for families whose activations fit it, and after a look at every weight.
TypeChoice keeping_type(const ModelWeights& base, std::span<const LazyModule> tuned,
                        int threads = 1);
TypeChoice keeping_type(const ModelWeights& base, const MergedModel& model, int threads);

/// A tensor as it would be written, and its values before the fine-tune.
struct TunedTensor {
  OutputTensor output;
  LazyTensor before;
};

/// For the tensors of a GGUF file that a fine-tune changes, each of which is then to be `widened`.
TypeChoice keeping_type(std::span<const TunedTensor> tensors, int threads);

/// `tensor` in `type`, unless its own is as precise or its rows do not fit that.
OutputTensor widened(OutputTensor tensor, DType type);

/// Sums of products of a fine-tune's change and the rounding error.
struct RoundingSums {
  /// `encoded` is `tuned` in `type`.
  static RoundingSums of(std::span<const float> before, std::span<const float> tuned, DType type,
                         const std::byte* encoded);

  void add(const RoundingSums& other, double times);
  /// Nothing if there is no change.
  std::optional<MergeRounding> rounding() const;

  double change_change = 0;
  double change_error = 0;
  double error_error = 0;
};

/// Measures what the types of a file do to an adapter's change, while the file is written.
class RoundingMeter {
 public:
  /// `before` is `tensor` without the adapter. The meter must outlive the writing.
  void watch(OutputTensor& tensor, LazyTensor before);

  /// Nothing if the adapter changed nothing.
  std::optional<MergeRounding> result() const;

 private:
  std::mutex mutex_;
  RoundingSums sums_;
};

}  // namespace graft
