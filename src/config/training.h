#pragma once

#include "config/groups.h"
#include "graft/train_options.h"
#include "train/run_settings.h"

namespace graft::config {

struct TrainCommand {
  TrainOptions options;
  std::string model;
  ModelOptions model_options;
  std::optional<int> ranks;
  Path config_file;

  void declare(RunSchema run);
  /// Once all is set, refuses options that could have no effect, and fills in what others imply.
  void settle(Schema& schema);
};

RunSettings run_settings(const TrainOptions& options);

/// Throws InputError for a value that is out of range, or that could have no effect.
void check_options(const TrainOptions& options);
/// The same without the files, which a plan does not need.
void check_settings(const TrainOptions& options);

}  // namespace graft::config
