#pragma once

#include <memory>
#include <optional>

#include "backend/gpu.h"
#include "base/token.h"
#include "graft/options.h"
#include "graft/reporter.h"
#include "parallel/flat_values.h"
#include "weights/model_weights.h"

namespace graft {

/// These settle each `auto`, and throw InputError for what this build or machine cannot do.
int thread_count(const RuntimeOptions& options);
enum class Purpose : std::uint8_t { Training, Inference };

/// By the device or the precision. Throws InputError if the two disagree.
bool insists_on_gpu(const RuntimeOptions& options);

/// The GPU that `options` ask for, or none for the CPU. A machine's ranks each take the one at
/// their `place`. `auto` takes a GPU only if it has room for the `resident` bytes, and says why if
/// not.
std::optional<Gpu> choose_gpu(const RuntimeOptions& options, Index resident, Reporter& reporter,
                              int place = 0);

/// A GPU is first checked against the reference loops.
std::unique_ptr<Backend> make_backend(const RuntimeOptions& options, Purpose purpose,
                                      const std::optional<Gpu>& gpu);
std::unique_ptr<Backend> make_host_backend(const RuntimeOptions& options, Purpose purpose);

/// A rank's backends. They are one, unless its shards are offloaded from the first to the second.
struct Devices {
  std::shared_ptr<Backend> device;
  std::shared_ptr<Backend> home = device;

  Memories memories() const { return {*device, *home}; }
};

/// `model` as `recompute` and `quantize` ask for it.
ModelWeights prepare_model(const ModelWeights& model, const RuntimeOptions& options,
                           Reporter& reporter);

/// The type of adapters' slots.
inline DType slot_type(Precision precision) {
  return precision == Precision::F32 ? DType::F32 : DType::BF16;
}

}  // namespace graft
