#pragma once

#include <cstddef>
#include <span>

#include "platform/file.h"

// The files that this process has mapped in place. A mapping shows whatever is written to its file
// later, so one that has been written to can no longer be trusted.
namespace graft {

/// Watches `file` until `forget_mapping`. If it is cut short and then read, the process ends with
/// status 1 and a message that names it.
void watch_mapping(std::span<const std::byte> bytes, FileDescriptor file, const Path& path);
void forget_mapping(std::span<const std::byte> bytes);

/// Throws Error if the file's size or time of last write has changed since it was mapped. Renaming,
/// replacing or removing it changes neither. A copy in memory always passes.
void check_unchanged(const MappedFile& file);

/// As MappedFile::release_pages, for some of any mapping. Other memory is left alone.
void release_mapped_pages(std::span<const std::byte> bytes);

}  // namespace graft
