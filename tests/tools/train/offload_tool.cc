// offload_tool MODEL ROWS lora|full adamw|sgd RATE CLIP on|off BYTES FOLDER, alone or under mpirun:
// takes five steps on a device of that much memory, and saves the shards. The first rank prints the
// figures.
#include <fmt/format.h>

#include "backend/cpu/cpu_backend.h"
#include "separate_memory.h"
#include "train/checkpoints/shard_files.h"
#include "train/options.h"
#include "train/training_loop.h"

namespace graft {
namespace {

void train(World& world, const std::vector<std::string>& words) {
  Reporter silent;
  const TrainOptions options{.method = words.at(2) == "full" ? Method::Full : Method::Lora,
                             .batch_size = 5,
                             .micro_tokens = 48,
                             .steps = 5,
                             .optimizer = words.at(3) == "sgd" ? Optimizer::Sgd : Optimizer::AdamW,
                             .learning_rate = std::stod(words.at(4)),
                             .schedule = Schedule::Constant,
                             .warmup = 0,
                             .clip = std::stod(words.at(5))};
  const ModelWeights model = ModelWeights::open(words.at(0), silent);
  const Dataset data =
      Dataset::load({.options = {words.at(1)}, .vocabulary = model.spec().vocabulary}, {}, silent);
  std::optional<AdapterData> adapter;
  if (options.method == Method::Lora) adapter = make_adapter(model, new_adapter_settings(options));
  const TrainedTensors tensors(model, adapter ? &*adapter : nullptr);

  const auto host = make_cpu_backend(DType::F32, best_isa(), 1);
  testing::SeparateMemoryBackend device(*host, std::stoll(words.at(7)));
  const int ranks = world.group().size;
  const Mesh mesh({.ranks = ranks, .shards = ranks}, world.group());
  TrainingLoop loop(options, tensors, data, nullptr, world, mesh,
                    {device, words.at(6) == "on" ? *host : device});
  loop.model().start(loop.plan({}), std::bind_front(&TrainedTensors::starting_values, &tensors), 1,
                     silent);
  std::vector<double> losses;
  std::vector<double> norms;
  for (std::int64_t step = 1; step <= loop.total_steps(); ++step) {
    const StepMetrics metrics = *loop.find_gradient(step, [](double /*share*/) { return true; });
    loop.update(metrics);
    losses.push_back(metrics.loss);
    norms.push_back(metrics.grad_norm);
  }
  write_shard(words.at(8), world.group(), loop.model().parameters);
  if (!world.leads()) return;
  fmt::print(R"({{"loss": [{}], "grad_norm": [{}]}})", fmt::join(losses, ", "),
             fmt::join(norms, ", "));
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  graft::World world;
  try {
    world.join(60);
    graft::train(world, {argv + 1, argv + argc});
  } catch (const std::exception& error) {
    world.abort(error.what());
  }
}
