#pragma once

#include "base/json_fwd.h"
#include "graft/train_options.h"
#include "lora/adapter.h"

namespace graft {

/// Throws InputError for a value that is out of range, or that could have no effect.
void check_options(const TrainOptions& options);

/// These fill in the defaults.
double peak_learning_rate(const TrainOptions& options);
NewAdapter new_adapter_settings(const TrainOptions& options);

/// The options that decide a run's result and so cannot change when it resumes, by flag.
Json fixed_settings(const TrainOptions& options);

}  // namespace graft
