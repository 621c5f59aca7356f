// ranks_tool MODEL ROWS FOLDER TENSOR_RANKS flat|rows, under mpirun: takes one step of full tuning
// through the public API. Each rank writes what that shows it to FOLDER/rank-N.json.
#include <fstream>

#include "base/json.h"
#include "graft/trainer.h"

int main(int argc, char** argv) {
  using graft::Json;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const graft::Job job = graft::Job::join();
  graft::Reporter silent;
  const graft::TrainOptions options{
      .data = {words.at(1)},
      .runtime = {.precision = graft::Precision::F32, .threads = 1},
      .output = words.at(2),
      .method = graft::Method::Full,
      .steps = 1,
      .shuffle = false,
      .parallel = {.tensor_parallel = std::stoi(words.at(3)),
                   .memory = {.use_orig_params = words.at(4) == "rows"},
                   .keep_partial_output = true}};
  graft::Trainer trainer(graft::Model::open(words.at(0), silent), options, silent, job);
  trainer.step();

  const auto as_json = [](const graft::ShardStepResult& result) {
    return Json{{"partial_output", result.partial_output},
                {"loss", result.loss},
                {"grad_norm", result.grad_norm},
                {"samples", result.samples}};
  };
  Json seen = {{"combined", as_json(graft::combine(trainer.shard_results()))}};
  for (const auto& shard : trainer.shard_results()) seen["shards"].push_back(as_json(shard));
  for (const auto& [name, shape] : trainer.local_parameters()) seen["parameters"][name] = shape;
  std::ofstream(options.output / ("rank-" + std::to_string(job.rank()) + ".json")) << seen;
}
