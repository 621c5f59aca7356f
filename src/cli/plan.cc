#include "graft/plan.h"

#include <array>

#include "base/units.h"
#include "cli/command.h"
#include "cli/json_text.h"
#include "platform/error.h"

namespace graft::cli {
namespace {

std::string flags_of(const LayoutPlan& plan) {
  constexpr std::array kShardings = {"full", "grad-op", "none", "hybrid"};
  const ParallelOptions& parallel = plan.parallel;
  std::string text;
  const auto add = [&](bool wanted, std::string_view flag, const auto& value) {
    if (wanted) text += fmt::format("{}{} {}", text.empty() ? "" : " ", flag, value);
  };
  add(plan.data_parallel > 1, "--shard", kShardings.at(static_cast<std::size_t>(parallel.shard)));
  add(parallel.shard_group.has_value(), "--shard-group", parallel.shard_group.value_or(0));
  add(parallel.tensor_parallel > 1, "--tensor-parallel", parallel.tensor_parallel);
  add(parallel.expert_parallel > 1, "--expert-parallel", parallel.expert_parallel);
  add(parallel.pipeline_parallel > 1, "--pipeline-parallel", parallel.pipeline_parallel);
  return text;
}

Json traffic_of(const LayoutPlan& plan) {
  const auto& [shards, replicas, tensor, experts, stages] = plan.traffic;
  return {{"shards", shards},
          {"replicas", replicas},
          {"tensor", tensor},
          {"experts", experts},
          {"stages", stages}};
}

Json as_json(const LayoutPlan& plan) {
  return {{"flags", flags_of(plan)},
          {"data_parallel", plan.data_parallel},
          {"fits", plan.fits},
          {"peak_bytes", plan.peak},
          {"at_rest_bytes", plan.at_rest},
          {"in_transit_bytes", plan.in_transit},
          {"activation_bytes", plan.activations},
          {"micro_tokens", plan.micro_tokens},
          {"passes", plan.passes},
          {"recomputed_blocks", plan.recomputed_blocks},
          {"received_bytes", traffic_of(plan)}};
}

std::string as_json(const TrainingPlan& plan, int ranks) {
  return json_line({{"parameters", plan.parameters},
                    {"trained_parameters", plan.trained_parameters},
                    {"ranks", ranks},
                    {"device_memory", plan.device_memory},
                    {"row_tokens", plan.row_tokens},
                    {"layout", as_json(plan.asked)},
                    {"suggested", plan.suggested ? as_json(*plan.suggested) : Json()}});
}

std::string as_text(std::string_view title, const LayoutPlan& plan) {
  const std::string flags = flags_of(plan);
  std::string traffic;
  const Json received = traffic_of(plan);
  for (const auto& [kind, bytes] : received.items()) {
    if (bytes == 0) continue;
    traffic += fmt::format("{}{} {}", traffic.empty() ? "" : ", ", kind,
                           format_bytes(bytes.get<std::uint64_t>()));
  }
  return fmt::format(
      "\n{}: {}\n"
      "  peak      {}, which {}\n"
      "  memory    {} at rest, {} in transit, {} of activations\n"
      "  passes    {} a step, of up to {} tokens, with {} blocks recomputed\n"
      "  received  {}\n",
      title, flags.empty() ? "one process" : flags, format_bytes_rounded_up(plan.peak),
      plan.fits ? "fits" : "does not fit", format_bytes(plan.at_rest),
      format_bytes(plan.in_transit), format_bytes(plan.activations), plan.passes, plan.micro_tokens,
      plan.recomputed_blocks, traffic.empty() ? "nothing" : traffic);
}

std::string as_text(const TrainingPlan& plan, int ranks, std::int64_t rows) {
  std::string text = fmt::format(
      "{} parameters, of which {} train, on {} rank{} of {}.\n"
      "Calculated for the fullest rank, and a step of {} rows of {} tokens.\n{}",
      plan.parameters, plan.trained_parameters, ranks, ranks == 1 ? "" : "s",
      format_bytes(plan.device_memory), rows, plan.row_tokens, as_text("As given", plan.asked));
  if (!plan.suggested) {
    return text + "\nNo layout fits; add ranks, or lower --max-length or what is trained.\n";
  }
  if (flags_of(*plan.suggested) == flags_of(plan.asked)) return text + "\nNo other is suggested.\n";
  return text + as_text("Suggested", *plan.suggested);
}

}  // namespace

void run_plan(Flags& flags, Console& console) {
  config::PlanCommand given;
  flags.parse(given);
  given.settle(flags);
  if (flags.given("data")) console.notice("The data is not read; every row counts as --max-length");
  Cluster& cluster = given.cluster;
  cluster.ranks = given.ranks.value_or(1);
  const TrainingPlan plan = plan_training(given.model, given.options, cluster, console);
  console.print(given.json ? as_json(plan, cluster.ranks)
                           : as_text(plan, cluster.ranks, given.options.batch_size));
}

}  // namespace graft::cli
