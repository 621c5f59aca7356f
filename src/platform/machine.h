#pragma once

#include <cstdint>

#include "platform/file.h"

namespace graft {

/// The cores this process may use: its affinity mask, capped by its control groups' CPU quotas.
/// `root` is where /proc and /sys are found.
int usable_cores(const Path& root = "/");

/// The memory that this process could still take without swapping, control groups included.
std::int64_t available_memory(const Path& root = "/");

}  // namespace graft
