#pragma once

#include "graft/train_options.h"
#include "weights/model_weights.h"

// What a run says at its start when it will work, but perhaps not as its user expects.
namespace graft {

/// For the text model of a vision model, on which PEFT finds an adapter by only one set of names.
void advise_on_adapter_names(const ModelWeights& base, Reporter& reporter);

void advise_on_length(const TrainOptions& options, std::int64_t steps, std::int64_t warmup_steps,
                      Reporter& reporter);

}  // namespace graft
