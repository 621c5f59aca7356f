#pragma once

#include <vector>

#include "platform/file.h"

// Questions about paths. What cannot be looked at counts as absent.
namespace graft {

/// True of a broken link too, which is then reported and not passed over.
bool is_present(const Path& path);
bool is_file(const Path& path);
bool is_folder(const Path& path);
bool is_same_file(const Path& left, const Path& right);

std::vector<Path> entries_of(const Path& folder);

}  // namespace graft
