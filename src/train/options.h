#pragma once

#include "adapters/adapter.h"
#include "base/json_fwd.h"
#include "graft/train_options.h"

namespace graft {

inline constexpr std::int64_t kDefaultPublishInterval = 10;
inline constexpr double kDefaultPublishTimeout = 30;

/// How `--eval-data` is read.
DataOptions eval_options(const TrainOptions& options);

/// All that DATA and `--eval-data` name.
std::vector<std::string> all_data_paths(const TrainOptions& options);

/// Throws InputError for a value that is out of range, or that could have no effect.
void check_options(const TrainOptions& options);
/// The same without the files, which a plan does not need.
void check_settings(const TrainOptions& options);
/// The same for what depends on the model, and on the adapter if there is one.
void check_options_fit(const TrainOptions& options, const ModelWeights& model,
                       const AdapterData* adapter, Reporter& reporter);

/// These fill in the defaults.
std::string published_name(const TrainOptions& options);
double peak_learning_rate(const TrainOptions& options);
NewAdapter new_adapter_settings(const TrainOptions& options);

/// The options that decide a run's result and so cannot change when it resumes, by flag.
Json fixed_settings(const TrainOptions& options);
/// Those, and the others that must be the same on all ranks.
Json shared_settings(const TrainOptions& options);

}  // namespace graft
