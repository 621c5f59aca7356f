#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graft/reporter.h"
#include "graft/train_options.h"
#include "platform/file.h"
#include "train/run_settings.h"

namespace graft {

/// What run.json holds beside the options: what the run was made from, and each `auto`'s answer.
struct RunRecord {
  static constexpr int kFormat = 1;

  std::string model;
  std::uint64_t model_fingerprint = 0;
  /// These two are empty in the runs of release 0.1.0.
  std::string model_digest;
  std::string init_adapter_digest;
  std::uint64_t data_fingerprint = 0;
  /// For templates that print the date.
  std::int64_t unix_time = 0;
  std::int64_t steps = 0;
  Precision precision = Precision::F32;
  bool on_gpu = false;
  bool shares_prefixes = false;
  std::int64_t micro_batch_tokens = 0;
  int checkpointed_blocks = 0;
  /// Empty for one process.
  std::string layout;

  /// Throws InputError if the file is damaged, or if `settings` would not continue the same run.
  static RunRecord read(const Path& file, const RunSettings& settings);
  /// Whether the file is of a run with these settings.
  static bool has_settings(const Path& file, const RunSettings& settings);
  void write(const Path& file, const RunSettings& settings) const;

  /// Gives `options` what this run settled on, and its runtime with each `auto` answered.
  RuntimeOptions carry_over(TrainOptions& options) const;

  /// Throws InputError if the model, the first adapter or the data differ from `earlier`'s. Warns
  /// of other changes.
  void check_continues(const RunRecord& earlier, const Path& folder, Reporter& reporter) const;
};

/// Of the bytes of a PEFT folder's config and weights, or of a GGUF adapter.
std::string adapter_digest(const Path& adapter);

}  // namespace graft
