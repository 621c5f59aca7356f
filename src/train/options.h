#pragma once

#include "adapters/adapter.h"
#include "graft/train_options.h"

namespace graft {

inline constexpr std::int64_t kDefaultPublishInterval = 10;
inline constexpr double kDefaultPublishTimeout = 30;

/// How `--eval-data` is read.
DataOptions eval_options(const TrainOptions& options);

/// All that DATA and `--eval-data` name.
std::vector<std::string> all_data_paths(const TrainOptions& options);

/// Throws InputError for an option that does not suit the model, or the adapter if there is one.
void check_options_fit(const TrainOptions& options, const ModelWeights& model,
                       const AdapterData* adapter, Reporter& reporter);

/// These fill in the defaults.
std::string published_name(const TrainOptions& options);
OptimizerOptions optimizer_options(const TrainOptions& options, double learning_rate);
double peak_learning_rate(const TrainOptions& options);
NewAdapter new_adapter_settings(const TrainOptions& options);

}  // namespace graft
