#include "graft/plan.h"

#include "adapters/vocabulary.h"
#include "api/base_model.h"
#include "api/text_front_end.h"
#include "config/training.h"
#include "parallel/layout_choice.h"
#include "platform/error.h"
#include "platform/machine.h"
#include "runtime/devices.h"
#include "train/options.h"
#include "train/planner/layout_planner.h"

namespace graft {
namespace {

LayoutPlanner::Setting settle(const Cluster& cluster, const TrainOptions& options,
                              const ModelSpec& spec) {
  constexpr Index kMaxLength = 1 << 24;
  if (cluster.ranks < 1 || cluster.ranks > kMaxRanks) {
    fail_input("@ranks must be from 1 to {}", kMaxRanks);
  }
  if (cluster.ranks_per_node.value_or(1) < 1) fail_input("@ranks-per-node must be 1 or more");
  if (cluster.device_memory && options.memory_limit) {
    fail_input("@memory-limit has no effect with @device-memory; leave one out");
  }
  const Index length = max_length_of(options.data, spec.max_positions);
  if (length < 2 || length > kMaxLength) fail_input("@max-length must be from 2 to {}", kMaxLength);
  const int on_node = std::min(cluster.ranks_per_node.value_or(cluster.ranks), cluster.ranks);
  return {
      cluster.ranks, on_node,
      cluster.device_memory.value_or(options.memory_limit.value_or(available_memory() / on_node)),
      length};
}

}  // namespace

TrainingPlan plan_training(const std::string& model, const TrainOptions& options,
                           const Cluster& cluster, Reporter& reporter) {
  config::check_settings(options);
  const ModelPlace place = locate_result(model, ModelFiles::WithoutWeights, reporter);
  ModelWeights outline = ModelWeights::outline(place.path, reporter);
  std::optional<AdapterData> adapter;
  if (const Path start = place.adapter_or(options.init_adapter, option("init-adapter"));
      !start.empty()) {
    adapter = read_adapter(start, outline, reporter);
    outline = model_for(&*adapter, outline);
  } else if (options.method == Method::Lora) {
    adapter = outline_adapter(outline, new_adapter_settings(options));
  }
  check_options_fit(options, outline, adapter ? &*adapter : nullptr, reporter);
  const TrainedTensors tensors(outline, adapter ? &*adapter : nullptr);

  // Nothing is computed, so the backends only stand for a precision and a memory.
  const bool on_gpu = insists_on_gpu(options.runtime);
  RuntimeOptions runtime{.precision = options.runtime.precision, .threads = 1};
  if (on_gpu && runtime.precision != Precision::F32) runtime.precision = Precision::BF16;
  const std::shared_ptr<Backend> device = make_host_backend(runtime, Purpose::Training);
  const std::shared_ptr<Backend> host = make_host_backend(runtime, Purpose::Training);
  if (on_gpu) device->set_caps(kGpuCaps);
  const bool offloads = options.parallel.memory.offload_to_cpu;
  if (offloads && !on_gpu) {
    reporter.warning(format_message("@offload-to-cpu has nothing to move without @device=cuda"));
  }
  if (on_gpu && !cluster.device_memory && !options.memory_limit) {
    reporter.warning(format_message(
        "without @device-memory, each GPU counts as having its part of this host's memory"));
  }
  const LayoutPlanner::Setting setting = settle(cluster, options, outline.spec());
  const LayoutPlanner planner(options, tensors, {device, offloads && on_gpu ? host : device},
                              setting);
  return {.parameters = outline.parameter_count(),
          .trained_parameters = tensors.value_count(),
          .row_tokens = setting.row_tokens,
          .device_memory = setting.device_memory,
          .asked = planner.plan(options.parallel),
          .suggested = planner.suggest()};
}

}  // namespace graft
