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
  const std::shared_ptr<Backend> host = make_cpu_backend(DType::F32, best_isa(), 1);
  const std::shared_ptr<Backend> device =
      std::make_shared<testing::SeparateMemoryBackend>(*host, std::stoll(words.at(7)));
  const int ranks = world.group().size;
  ModelRuntime runtime({device, words.at(6) == "on" ? host : device},
                       Mesh({.ranks = ranks, .shards = ranks}, world.group()), model, adapter,
                       {.trains = true});
  TrainingLoop loop(options, runtime, data, nullptr, world);
  const MemoryPlan plan = loop.plan({});
  runtime.load(1, silent);
  runtime.pipeline().reserve(plan.pass);
  runtime.base().read(std::bind_front(&TrainedTensors::starting_values, &runtime.base().tensors()));
  ParameterGroup parameters(runtime.base(), runtime.memories().home);
  parameters.prepare(options.optimizer);

  std::vector<double> losses;
  std::vector<double> norms;
  for (std::int64_t step = 1; step <= loop.total_steps(); ++step) {
    StepMetrics metrics =
        *loop.find_gradient(step, parameters, [](double /*fraction*/) { return true; });
    loop.update(parameters, metrics);
    losses.push_back(metrics.loss);
    norms.push_back(metrics.grad_norm);
  }
  write_shard(words.at(8), world.group(), parameters);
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
