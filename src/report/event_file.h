#pragma once

#include <span>

#include "graft/train_options.h"
#include "platform/open_file.h"

namespace graft {

/// A run's scalars for TensorBoard, under the tags that transformers' Trainer gives them.
class EventFile {
 public:
  /// Replaces the file with one of `history`, whose steps are laid end to end from `unix_time`.
  EventFile(Path path, std::span<const StepMetrics> history, double unix_time);

  void append(const StepMetrics& step, double unix_time);

 private:
  OpenFile file_;
};

}  // namespace graft
