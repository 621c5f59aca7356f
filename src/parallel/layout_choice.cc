#include "parallel/layout_choice.h"

#include <fmt/format.h>

#include "base/function_ref.h"
#include "parallel/model_shard.h"
#include "platform/error.h"

namespace graft {
namespace {

// Refuses a `value` of the option `name` that does not divide `ranks`, or that has an obstacle.
void check_split(std::string_view name, int value, int ranks, std::string_view which_ranks,
                 FunctionRef<std::string(int)> obstacle) {
  std::string cause;
  if (value < 1 || ranks % value != 0) {
    cause = fmt::format("it does not divide the {} {}", ranks, which_ranks);
  } else if (value > 1) {
    cause = obstacle(value);
  }
  if (cause.empty()) return;
  std::vector<int> possible = {1};
  for (int other = 2; other <= ranks; ++other) {
    if (ranks % other == 0 && obstacle(other).empty()) possible.push_back(other);
  }
  fail_input("{} cannot be used: {}. It can be {}{}", option(name, std::to_string(value)), cause,
             fmt::join(possible, ", "),
             ranks == 1 ? spell_options("; start more ranks with @ranks, mpirun or srun") : "");
}

int shard_count(const ParallelOptions& options, const RankLayout& layout, int ranks_per_machine) {
  if (options.shard != Sharding::Hybrid) {
    if (options.shard_group) fail_input("@shard-group has no effect without @shard=hybrid");
    return options.shard == Sharding::None ? 1 : layout.data();
  }
  const int shards =
      options.shard_group.value_or(std::clamp(ranks_per_machine / layout.tensor, 1, layout.data()));
  check_split(
      "shard-group", shards, layout.data(), "ranks that take different rows", [&](int size) {
        const bool nested = size % layout.experts == 0 || layout.experts % size == 0;
        return nested ? "" : spell_options("neither it nor @expert-parallel divides the other");
      });
  return shards;
}

}  // namespace

RankLayout choose_layout(const ParallelOptions& options, const ModelSpec& spec, int ranks,
                         int ranks_per_machine) {
  RankLayout layout{.ranks = ranks,
                    .tensor = options.tensor_parallel,
                    .stages = options.pipeline_parallel,
                    .experts = options.expert_parallel};
  check_split("tensor-parallel", layout.tensor, ranks, ranks == 1 ? "rank" : "ranks",
              [&](int size) { return obstacle_to_tensor_split(spec, size); });
  check_split("pipeline-parallel", layout.stages, ranks / layout.tensor,
              layout.tensor > 1 ? "tensor groups" : "ranks", [&](int size) {
                return size <= std::ssize(spec.blocks)
                           ? ""
                           : fmt::format("the model has only {} blocks", spec.blocks.size());
              });
  check_split("expert-parallel", layout.experts, layout.data(), "ranks that take different rows",
              [&](int size) -> std::string {
                if (!has_experts(spec)) return "the model has no experts";
                return size <= kMaxExpertRanks ? ""
                                               : fmt::format("the limit is {}", kMaxExpertRanks);
              });
  layout.shards = shard_count(options, layout, ranks_per_machine);
  return layout;
}

void warn_of_layout(const ParallelOptions& options, const RankLayout& layout, Reporter& reporter) {
  const auto warn = [&](const char* text) { reporter.warning(spell_options(text)); };
  if (layout.data() == 1 && options.shard != Sharding::Full) {
    warn("@shard has no effect, since no two ranks take different rows");
  } else if (options.shard == Sharding::Hybrid && layout.shards == layout.data()) {
    warn("@shard=hybrid has one group, and so is @shard=full; see @shard-group");
  }
  if (layout.shards > 1) return;
  if (!options.memory.limit_all_gathers) {
    warn("@no-limit-all-gathers has no effect, since no weight is sharded");
  }
  if (options.memory.use_orig_params) {
    warn("@use-orig-params changes no memory, since no weight is sharded");
  }
}

}  // namespace graft
