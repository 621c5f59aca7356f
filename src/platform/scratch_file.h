#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "platform/file.h"

// Files without a name, of which nothing is left however the process ends.
namespace graft {

/// One that lies in memory, for another process to read or write.
FileDescriptor memory_file(std::string_view contents = {});

/// TMPDIR, or else a folder that is on a disk.
Path temporary_folder();
FileDescriptor temporary_file(const Path& folder);

/// Fills `bytes` from `offset` on, or throws an error that names `path` and the cause.
void read_at(const FileDescriptor& file, std::int64_t offset, std::span<std::byte> bytes,
             const Path& path);

}  // namespace graft
