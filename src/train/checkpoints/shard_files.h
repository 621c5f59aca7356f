#pragma once

// A checkpoint of several ranks is a safetensors file from each, with the pieces that it owns. A
// piece says where in its whole tensor it lies, so any other layout can read it. docs/formats.md
// has the format.

#include <memory>

#include "train/optim/parameter_group.h"

namespace graft {

/// What the name of an optimizer's state adds to a tensor's name, in these files and in a lone
/// process's.
std::string suffix_of(std::string_view state);

void write_shard(const Path& checkpoint, const RankGroup& world, const ParameterGroup& parameters);

bool holds_shards(const Path& checkpoint);
bool holds_all_shards(const Path& checkpoint, int ranks);

/// Whole tensors, read from the pieces as their rows are wanted. Both it and the tensors throw
/// InputError for files that are damaged or incomplete.
TensorSource read_shards(const Path& checkpoint, std::string_view state);

}  // namespace graft
