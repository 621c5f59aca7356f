#pragma once

// A save of several ranks is a safetensors file from each, with the pieces that it owns. A piece
// says where in its whole tensor it lies, so any other layout can read it. docs/formats.md has the
// format.

#include <memory>

#include "train/optim/parameter_group.h"

namespace graft {

/// What a quantity adds to a tensor's name, in these files and in a lone process's.
std::string_view suffix_of(Quantity quantity);

void write_shard(const Path& save, const RankGroup& world, const ParameterGroup& parameters);

bool holds_shards(const Path& save);
bool holds_all_shards(const Path& save, int ranks);

/// Whole tensors, read from the pieces as their rows are wanted. Both it and the tensors throw
/// InputError for files that are damaged or incomplete.
TensorSource read_shards(const Path& save, Quantity quantity);

}  // namespace graft
