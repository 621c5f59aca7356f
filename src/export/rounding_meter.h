#pragma once

#include <mutex>
#include <optional>

#include "formats/tensor_writer.h"
#include "graft/export.h"

namespace graft {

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
