#pragma once

#include <deque>
#include <vector>

#include "backend/device_tensor.h"
#include "model/weights.h"
#include "parallel/flat_values.h"
#include "parallel/shard_layout.h"

namespace graft {

/// A rank's memory for the weights that do not train. Until they are loaded, the modules get their
/// shapes alone.
class FrozenWeights {
 public:
  /// All must outlive it.
  FrozenWeights(const TrainedTensors& tensors, const ModelShard& model_shard,
                const RankGroup& tensor, Memories memories, Weights& weights);

  /// Between these two, it reads the model's files.
  void start_loading(int threads) { pool_.emplace(threads); }
  void end_loading() { pool_.reset(); }

  /// Norms, biases and the like are small, so every rank has all of its stage's, in f32.
  void bind_vectors();
  Index vector_bytes() const { return vector_bytes_; }

  /// Gives the modules a bundle's matrices, which will be gathered at `address` or, if that is
  /// null, are held whole: in the model's files where they can be.
  void bind_matrices(Bundle& bundle, std::byte* address);
  static Index whole_bytes(const Bundle& bundle);

  /// Writes a range of the bundle's gathered bytes.
  void read_shard(const Bundle& bundle, Range bytes, std::byte* to);

 private:
  void bind_vector(ModuleId id, TensorPart part);
  Matrix hold_whole(LocalMatrix& local);

  const TrainedTensors& tensors_;
  const ModelShard& model_shard_;
  RankGroup tensor_;
  Memories memories_;
  Weights& weights_;
  std::optional<ThreadPool> pool_;
  Index vector_bytes_ = 0;
  std::vector<Buffer> buffers_;
  std::deque<QuantizedTensor> taken_;
  std::vector<DeviceTensor> shared_;
};

}  // namespace graft
