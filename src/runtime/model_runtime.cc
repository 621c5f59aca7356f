#include "runtime/model_runtime.h"

#include <functional>

#include "adapters/vocabulary.h"
#include "platform/error.h"

namespace graft {

ModelRuntime::ModelRuntime(Devices devices, Mesh mesh, ModelWeights model,
                           std::optional<AdapterData> adapter, const WeightSettings& settings)
    : devices_(std::move(devices)),
      mesh_(std::move(mesh)),
      base_(std::move(model), std::move(adapter), mesh_, memories(), settings, false),
      pipeline_(base_.on_rank(), mesh_.stages, backend()) {}

std::unique_ptr<ModelRuntime> ModelRuntime::open(const ModelWeights& model,
                                                 std::optional<AdapterData> adapter,
                                                 const RuntimeOptions& options,
                                                 Reporter& reporter) {
  if (options.precision == Precision::FP8) {
    fail_input("@precision=fp8 is for training; its results run in bf16, and see @quantize");
  }
  ModelWeights prepared = prepare_model(model, options, reporter);
  Devices devices{make_backend(options, Purpose::Inference,
                               choose_gpu(options, prepared.weight_bytes(), reporter))};
  auto runtime = std::make_unique<ModelRuntime>(
      std::move(devices), Mesh({}, {}), std::move(prepared), std::move(adapter), WeightSettings());
  runtime->load(1, reporter);
  return runtime;
}

void ModelRuntime::load(int threads, Reporter& reporter) {
  base_.load(threads, reporter);
  const Index free = backend().free_memory();
  // A GPU has the weights by now. Mapped files do not count as used, and if they do not fit they
  // are read again from the disk.
  const Index total =
      backend().caps().has_own_memory ? free : std::max(free - model().weight_bytes(), free / 4);
  budget_ = {total, total / 2};
}

bool ModelRuntime::has_whole_model() const {
  const RankLayout& layout = mesh_.layout;
  return layout.tensor * layout.stages * layout.experts * layout.shards == 1;
}

std::shared_ptr<WeightSet> ModelRuntime::add_adapter(AdapterData adapter, bool trains) {
  ensure(trains ? mesh_.all.alone() : has_whole_model(), "one rank, for several adapters");
  ModelWeights resized = model_for(&adapter, model());
  auto added = std::make_shared<WeightSet>(std::move(resized), std::move(adapter), mesh_,
                                           memories(), WeightSettings{trains}, true);
  Reporter silent;
  added->load(1, silent);
  if (trains) added->read(std::bind_front(&TrainedTensors::starting_values, &added->tensors()));
  return added;
}

}  // namespace graft
