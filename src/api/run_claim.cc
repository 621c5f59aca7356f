#include "api/run_claim.h"

#include <ctime>

#include "api/internals.h"
#include "config/training.h"
#include "parallel/layout_choice.h"
#include "platform/error.h"
#include "train/agreement.h"

namespace graft {

RunClaim::RunClaim(World& world, const Model& model, const TrainOptions& options,
                   Reporter& reporter) {
  world.together([&] { config::check_options(options); });
  world.set_timeout(options.parallel.rank_timeout);
  const RunSettings settings = config::run_settings(options);
  require_same_settings(world, settings);

  const RankGroup& all = world.group();
  // The layout must not follow a machine that has fewer ranks than the first.
  const int per_machine = gather_values(all, world.neighbours().ranks).front();
  world.together([&] {
    layout = choose_layout(options.parallel, Internals::of(model).model_weights.spec(), all.size,
                           per_machine);
    if (!all.alone()) check_inputs_are_files(options);
    if (world.leads()) folder.emplace(options, settings, model.path());
  });
  const bool replaces = world.any(folder && folder->replaces());
  if (!folder) folder.emplace(options.output, replaces);
  if (replaces && options.resume) {
    reporter.notice(fmt::format(
        "Going on with the run in {}. To resume the one that it is to replace, remove that folder",
        folder->path().string()));
  }
  resumed_step = gather_values(all, folder->resumed_step()).front();
  unix_time = gather_values<std::int64_t>(all, std::time(nullptr)).front();
  world.together([&] {
    if (resumed_step > 0)
      unix_time = earlier.emplace(RunRecord::read(folder->record_path(), settings)).unix_time;
  });
}

void RunClaim::read_checkpoint(FunctionRef<void(const Path&)> read) const {
  const Path checkpoint = folder->checkpoint_path(resumed_step);
  try {
    read(checkpoint);
  } catch (const InputError& error) {
    fail_input("{}. If the checkpoint is damaged, remove {} to resume from the one before",
               error.what(), checkpoint.string());
  }
}

}  // namespace graft
