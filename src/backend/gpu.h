#pragma once

// NVIDIA's GPUs, for those who need not know how they are driven.

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace graft {

inline constexpr const char* kGpuDriver = "libcuda.so.1";

struct Gpu {
  /// Among those that this process may see.
  int number = 0;
  std::string name;
  /// Such as 90, for sm_90.
  int architecture = 0;
  Index memory = 0;
  std::array<char, 16> identity{};
  /// Why Graft cannot use it, or nothing.
  std::string obstacle;
  /// On sm_90, unless GRAFT_GPU_KERNELS is `portable`.
  bool has_hopper_kernels = false;
};

/// There is at least one. Throws InputError, which says what is missing: the GPU, its driver, or
/// this build's support for them.
std::vector<Gpu> find_gpus();

/// Whether the machine has a GPU of NVIDIA's or their driver, and the user has not hidden all GPUs.
bool may_have_gpu();

/// Throws InputError for a GPU with an obstacle, or one that others have taken.
Index free_memory_of(const Gpu& gpu);

/// Such as "driver for CUDA 13.0, cuBLASLt 13.1.0".
std::string gpu_software();

/// Throws InputError for a GPU with an obstacle, or if the driver or cuBLASLt will not do.
std::unique_ptr<Backend> make_cuda_backend(DType compute_type, const Gpu& gpu);

}  // namespace graft
