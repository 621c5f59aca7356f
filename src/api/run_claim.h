#pragma once

#include "comm/world.h"
#include "graft/model.h"
#include "parallel/mesh.h"
#include "train/checkpoints/run_folder.h"
#include "train/checkpoints/run_record.h"

namespace graft {

/// Where a run takes place, and what it goes on from.
struct RunClaim {
  /// Checks the options and locks the folder, in which nothing changes yet. It waits for all ranks.
  RunClaim(World& world, const Model& model, const TrainOptions& options, Reporter& reporter);

  /// Has `read` open the checkpoint that the run resumes from, and adds the way out to its errors.
  void read_checkpoint(FunctionRef<void(const Path&)> read) const;

  RankLayout layout;
  std::optional<RunFolder> folder;
  /// 0, and no record, for a new run.
  std::int64_t resumed_step = 0;
  std::optional<RunRecord> earlier;
  /// For templates that print the date.
  std::int64_t unix_time = 0;
};

}  // namespace graft
