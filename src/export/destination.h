#pragma once

#include <span>
#include <string>

#include "base/staged_folder.h"
#include "tensor/matrix.h"

// Where an export goes, and what it may replace.
namespace graft {

/// Throws InputError if `path` cannot become a file, would replace one of `inputs` (files, or
/// folders that stand for a model's or an adapter's files), or exists without `overwrite`.
void check_output_file(const Path& path, std::span<const Path> inputs, bool overwrite);

enum class Holding : std::uint8_t { Model, Adapter };

/// The same for a folder, which may exist if it is empty. A model never replaces an adapter, nor
/// the other way round, and nothing replaces a run's result.
void check_output_folder(const Path& path, std::span<const Path> inputs, bool overwrite,
                         Holding holding);

/// Throws Error if the disk of `folder` has no room for `bytes`.
void check_free_space(const Path& folder, Index bytes);

/// Whether an export might write a folder's entry of this name, or a reader might take it for the
/// model's or the adapter's.
bool is_model_file(const std::string& name);

}  // namespace graft
