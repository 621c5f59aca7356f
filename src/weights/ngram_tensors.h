#pragma once

#include <vector>

#include "families/saved_layout.h"
#include "formats/write_safetensors.h"
#include "weights/tensor_finder.h"

// A folder holds a table of n-grams in shards, beside the constants of its hashes.
namespace graft {

std::vector<IntegerVector> ngram_constants(const ModuleSpec& table, const ModelSpec& spec);

/// The table, whole or with a part for each shard. Throws InputError if the folder holds constants
/// that are not the spec's.
ModuleTensors take_ngram_table(TensorFinder& finder, const ModuleSpec& table,
                               const ModelSpec& spec);

}  // namespace graft
