#pragma once

#include <mutex>
#include <optional>

#include "formats/tensor_writer.h"
#include "graft/export.h"

namespace graft {

/// Measures what the types of a file do to an adapter's change, while the file is written.
class RoundingMeter {
 public:
  /// `before` is `tensor` without the adapter. The meter must outlive the writing.
  void watch(OutputTensor& tensor, LazyTensor before);

  /// Nothing if the adapter changed nothing.
  std::optional<MergeRounding> result() const;

 private:
  /// Sums of products of the adapter's change and the rounding error.
  struct Sums {
    double change_change = 0;
    double change_error = 0;
    double error_error = 0;
  };

  std::mutex mutex_;
  Sums sums_;
};

}  // namespace graft
