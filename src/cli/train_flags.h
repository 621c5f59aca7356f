#pragma once

#include <optional>

#include "cli/flags.h"
#include "graft/train_options.h"

namespace graft::cli {

/// The flags that `train` and `plan` share.
struct TrainFlags {
  TrainOptions options;
  ModelOptions model_options;
  std::optional<int> ranks;

  /// MODEL, DATA and the output, which a plan does not need.
  void add_files(Flags& flags, std::string& model);
  void add(Flags& flags);
  /// After parsing, refuses those that could have no effect, and fills in what others imply.
  void settle(const Flags& flags);
};

}  // namespace graft::cli
