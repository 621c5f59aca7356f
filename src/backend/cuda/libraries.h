#pragma once

// Where NVIDIA's libraries are found, and what to say if they are not.

#include <string>

#include "platform/shared_library.h"

namespace graft::cuda {

inline constexpr int kOldestCuda = 12;

/// The CUDA that the driver is for, such as 12080.
int driver_version();
/// Such as "12.8".
std::string version_text(int version);

/// These throw InputError, which says what to install.
SharedLibrary load_blas();
SharedLibrary load_nccl();

std::string how_to_update_blas(int major);

}  // namespace graft::cuda
