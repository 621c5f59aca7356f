#pragma once

#include <string>

#include "base/json_fwd.h"
#include "graft/train_options.h"

namespace graft {

/// The flags that name a run's files and say how to read them.
Json inputs_of(const TrainOptions& options);

/// The flags that shape a run's prompts, as a JSON object. Empty if there are none.
std::string prompt_flags(const TrainOptions& options);

}  // namespace graft
