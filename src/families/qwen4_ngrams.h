#pragma once

#include "families/config.h"
#include "families/model_spec.h"

// Qwen4's hashed n-gram embeddings, which its configs call PLE.
namespace graft {

/// Not transformers' key: the multipliers themselves, for a file that does not tell their seed.
inline constexpr std::string_view kNgramMultipliersKey = "ple_layer_multipliers";

/// Gives them to the blocks that `ple_layer_ids` names.
void add_ngrams(const Config& config, ModelSpec& spec);

}  // namespace graft
