#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace graft {

/// What ranks that take different rows keep of the weights, with PyTorch FSDP's meanings.
enum class Sharding {
  /// Each keeps a shard of the weights, the gradients and the optimizer's state. A block is
  /// gathered for the forward pass, and again for the backward pass.
  Full,
  /// The same, but a block stays gathered until the weights change.
  GradOp,
  /// Each keeps everything.
  None,
  /// `Full` within groups of ranks, and each group keeps everything.
  Hybrid,
};

struct MemoryConfig {
  /// At most two blocks are gathered at once. Otherwise every block has memory of its own, and all
  /// gathers start with the micro-batch.
  bool limit_all_gathers = true;
  /// Each trained tensor is cut by rows, and keeps its name. Otherwise those of a block are one
  /// flat buffer, cut evenly.
  bool use_orig_params = false;
  /// Shards, gradients and the optimizer's state stay in host memory, where the update runs. A
  /// block is on the device only while it is in use.
  bool offload_to_cpu = false;
};

/// How a run is laid over its ranks. Those that tensors and the pipeline leave take different rows.
struct ParallelOptions {
  Sharding shard = Sharding::Full;
  /// For `Hybrid`. By default, as many as one machine has of the ranks that take different rows.
  std::optional<int> shard_group;
  int tensor_parallel = 1;
  /// The experts are spread over this many of the ranks that take different rows.
  int expert_parallel = 1;
  int pipeline_parallel = 1;
  MemoryConfig memory;
  /// Seconds without a sign of life from a rank, after which the job ends.
  double rank_timeout = 60;
  /// Fills ShardStepResult::partial_output.
  bool keep_partial_output = false;
};

/// What a step gave on one shard of a tensor-parallel group.
struct ShardStepResult {
  /// Its partial sum of the last block's output, [tokens, hidden], for the tokens that this
  /// rank ran. Empty unless asked for, and on all but the pipeline's last stage.
  std::vector<float> partial_output;
  /// The mean over `samples`.
  float loss = 0;
  /// Over the parameters that it owns.
  float grad_norm = 0;
  /// The trained tokens whose label lies in its part of the vocabulary.
  std::size_t samples = 0;
};

/// The result of a whole tensor group: the sum of the outputs, the losses weighted by samples, and
/// the root of the summed squared norms. Throws InputError for outputs of different lengths, or
/// none.
ShardStepResult combine(std::span<const ShardStepResult> shards);

/// The processes that `mpirun` or `srun` started together, each of which is a rank. Copies are the
/// same job. Every rank must make the same calls, on it and on a Trainer, in the same order.
class Job {
 public:
  /// This process alone.
  Job();

  /// Starts MPI, once in a process, if a launcher started it; else this process alone. Throws
  /// InputError if the build has no MPI. The ranks have five times the timeout to find one another.
  static Job join(double rank_timeout = 60);
  static bool has_launcher();

  int rank() const;
  int size() const;

  /// Runs `work`, which must not itself involve other ranks, and waits for all. If it throws on
  /// any, the error of the lowest such rank is thrown on all.
  void together(const std::function<void()>& work) const;

  /// Whether it holds on any rank.
  bool any(bool holds) const;

  /// Whether the last error was thrown on all ranks. After one that was not, the others wait for
  /// this rank until `abort` or its end.
  bool failed_together() const;

  /// Prints the message, and ends every rank with status 1.
  [[noreturn]] void abort(std::string_view message) const;

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace graft
