#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "graft/moe.h"
#include "graft/options.h"
#include "graft/parallel.h"

namespace graft {

enum class Method { Lora, Full };
enum class Optimizer { AdamW, Sgd };
enum class Schedule { Cosine, Linear, Constant };
enum class Checkpointing { Auto, On, Off };

/// One update. The fields are as in TrainOptions.
struct OptimizerOptions {
  Optimizer optimizer = Optimizer::AdamW;
  double learning_rate = 2e-4;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double clip = 1;
};

/// The flags of `graft train`, under the same names. An option that is set but could have no
/// effect is refused.
struct TrainOptions {
  DataOptions data;
  ChatOptions chat;
  RuntimeOptions runtime;
  /// The folder for the result, the checkpoints and the metrics.
  std::filesystem::path output;

  Method method = Method::Lora;
  /// 16 by default.
  std::optional<std::int64_t> rank;
  /// Twice the rank by default.
  std::optional<double> alpha;
  double dropout = 0;
  bool rslora = false;
  /// transformers' module names, "all-linear", "experts" and "router". Empty for "all-linear".
  std::vector<std::string> targets;
  /// Start from this adapter, with its rank, scale and targets.
  std::filesystem::path init_adapter;

  /// Rows per optimizer step.
  std::int64_t batch_size = 16;
  /// The most tokens in one micro-batch. It changes memory, not the result.
  std::optional<std::int64_t> micro_tokens;
  /// One epoch by default. A fraction takes that part of an epoch's steps, rounded up.
  std::optional<double> epochs;
  std::optional<std::int64_t> steps;
  std::uint64_t seed = 0;
  bool shuffle = true;

  Optimizer optimizer = Optimizer::AdamW;
  /// 2e-4 by default, and 2e-5 for full tuning.
  std::optional<double> learning_rate;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  Schedule schedule = Schedule::Cosine;
  /// Steps or, below 1, a fraction of them.
  double warmup = 0.03;
  double weight_decay = 0;
  /// The largest gradient norm; 0 for no limit.
  double clip = 1;

  Checkpointing checkpointing = Checkpointing::Auto;
  /// Bytes for each rank, mapped weights included. By default, its part of what the machine has
  /// free.
  std::optional<std::int64_t> memory_limit;

  /// Validation rows: data that is read like `data`, or a fraction of `data` that is held out.
  std::string eval_data;
  double eval_fraction = 0;
  /// By default, validation runs at the end of each epoch and of the run.
  std::optional<std::int64_t> eval_every;
  /// By default, the run is saved every 30 minutes and at its end.
  std::optional<std::int64_t> save_every;
  /// Go on from the newest checkpoint in `output`, if there is one.
  bool resume = false;
  /// Replace a run that `output` holds.
  bool overwrite = false;

  /// Serial by default.
  std::optional<MoeCombineGradientStrategy> moe_combine_gradient;
  /// The factor on the routers' load-balancing loss.
  double router_aux_loss = 0;

  ParallelOptions parallel;
  PublishOptions publish;

  /// Rows of a step that begin alike compute that part once, wherever the gradient stays the same.
  bool share_prefixes = true;
  /// Time each operation, for `Trainer::profile`. A GPU then runs them one at a time.
  bool profile = false;
  /// The rows that `Trainer::close` answers for the report, at most 64. None by default.
  std::optional<std::int64_t> report_samples;
  /// Like `eval_data`, and read after it.
  std::vector<std::string> more_eval_data;
  /// The split of `eval_data`, where that is a folder or a hub dataset.
  std::string eval_split;
  /// As `DataOptions::contents`, for `eval_data`.
  std::shared_ptr<const std::string> eval_contents;
};

/// All the calls of one kind of operation.
struct OperationTime {
  std::string name;
  std::int64_t calls = 0;
  double seconds = 0;
  /// What its matmuls need. 0 if they are not counted.
  double flops = 0;
  /// What the same threads reach in the same type, with nothing to load. 0 if not measured.
  double peak_flops_per_second = 0;
};

/// One line of metrics.jsonl.
struct StepMetrics {
  /// Counts from 1.
  std::int64_t step = 0;
  /// From before the update.
  double loss = 0;
  /// From before clipping.
  double grad_norm = 0;
  double learning_rate = 0;
  /// Rows.
  std::int64_t samples = 0;
  std::int64_t tokens = 0;
  std::int64_t target_tokens = 0;
  double seconds = 0;
  std::optional<double> eval_loss;
  /// The load-balancing loss, before its factor. It is no part of `loss`.
  std::optional<double> aux_loss;
  /// With several ranks: the most that any received from the others, and waited for them.
  std::optional<std::int64_t> received_bytes;
  std::optional<double> wait_seconds;
  /// In a step that is published: how much of `seconds` went into copying the adapter.
  std::optional<double> publish_seconds;
};

}  // namespace graft
