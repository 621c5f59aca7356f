#pragma once

#include <optional>

#include "adapters/adapter.h"
#include "data/dataset.h"

namespace graft {

/// Makes a new run's adapter also train the head's rows for those of the data's targets that the
/// model never learnt, such as a base model's end-of-turn token, and says so. `tokenizer` is absent
/// if the rows needed none; the model's is then read, if it has one.
void adapt_untrained_targets(AdapterData& adapter, const ModelWeights& model, const Dataset& data,
                             std::optional<Tokenizer> tokenizer, Reporter& reporter);

}  // namespace graft
