#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "graft/reporter.h"
#include "graft/train_options.h"

namespace graft {

/// What run.json holds beside the options: what the run was made from, and each `auto`'s answer.
struct RunRecord {
  static constexpr int kFormat = 1;

  std::string model;
  std::uint64_t model_fingerprint = 0;
  std::uint64_t data_fingerprint = 0;
  /// For templates that print the date.
  std::int64_t unix_time = 0;
  std::int64_t steps = 0;
  Precision precision = Precision::F32;
  bool on_gpu = false;
  bool shares_prefixes = false;
  std::int64_t micro_tokens = 0;
  int recomputed_blocks = 0;
  /// Empty for one process.
  std::string layout;

  /// Throws InputError if the file is damaged, or if `options` would not continue the same run.
  static RunRecord read(const Path& file, const TrainOptions& options);
  void write(const Path& file, const TrainOptions& options) const;

  /// Throws InputError if the model or the data differ from `earlier`'s. Warns of other changes.
  void check_continues(const RunRecord& earlier, const Path& folder, Reporter& reporter) const;
};

}  // namespace graft
