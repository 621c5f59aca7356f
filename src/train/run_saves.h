#pragma once

#include <optional>

#include "comm/world.h"
#include "train/run_folder.h"
#include "train/shard_files.h"
#include "usage/saved_usage.h"

namespace graft {

/// What a result holds beside the trained values.
struct ResultDetails {
  const Checkpoint& base;
  /// As the user named it.
  std::string base_name;
  SavedUsage usage;
};

/// Writes and reads a run's saves and its result. The arguments must outlive it.
class RunSaves {
 public:
  RunSaves(World& world, RunFolder& folder, const TrainedTensors& tensors, Parameters& parameters,
           ResultDetails details);

  /// These three involve no other rank. Step 0 has the starting values.
  void check_space(Reporter& reporter) const;
  TensorSource values_at(std::int64_t step) const;
  void read_moments(std::int64_t step);

  /// It counts only once every rank has written its part.
  void save(std::int64_t step);
  /// The first rank writes it. With several, it is made from that step's save.
  void write_result(std::int64_t step);

 private:
  DType result_type() const;
  void write_whole_save(const Path& draft) const;
  void write_weights(const Path& folder, DType type, const TensorSource& values) const;

  World& world_;
  RunFolder& folder_;
  const TrainedTensors& tensors_;
  Parameters& parameters_;
  ResultDetails details_;
};

}  // namespace graft
