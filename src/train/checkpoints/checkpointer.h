#pragma once

#include <optional>

#include "chat/usage/saved_usage.h"
#include "comm/world.h"
#include "train/checkpoints/run_folder.h"
#include "train/checkpoints/shard_files.h"

namespace graft {

/// What a result holds beside the trained values.
struct ResultDetails {
  const ModelWeights& base;
  /// As the user named it.
  std::string base_name;
  SavedUsage usage;
};

/// Writes and reads a run's checkpoints and its result. The arguments must outlive it.
class Checkpointer {
 public:
  Checkpointer(World& world, RunFolder& folder, const TrainedTensors& tensors,
               ParameterGroup& parameters, ResultDetails details);

  /// These two involve no other rank. Step 0 has the starting values, and no optimizer's state.
  void check_space(Optimizer optimizer, std::optional<std::int64_t> checkpoints,
                   Reporter& reporter) const;
  void restore(std::int64_t step);

  /// It counts only once every rank has written its part.
  void save(std::int64_t step);

  /// The parts of `save`, for ranks that cannot talk. The first rank commits.
  bool can_save_in_background() const { return parameters_.are_on_host(); }
  bool write_part_if_finite(std::int64_t step);
  bool has_all_parts(std::int64_t step) const;
  void commit(std::int64_t step);

  /// For the first rank. With several, it is made from that step's checkpoint. A model gets the
  /// narrowest type that keeps the fine-tune.
  void write_result(std::int64_t step, Reporter& reporter);

 private:
  TensorSource values_at(std::int64_t step) const;
  void write_part(std::int64_t step);
  void write_whole_checkpoint(const Path& draft) const;
  void write_weights(const Path& folder, DType type, const TensorSource& values) const;

  World& world_;
  RunFolder& folder_;
  const TrainedTensors& tensors_;
  ParameterGroup& parameters_;
  ResultDetails details_;
  /// The step whose draft has this rank's part.
  std::optional<std::int64_t> drafted_step_;
  std::optional<DType> announced_type_;
};

}  // namespace graft
