#include <algorithm>
#include <cstdlib>

#include "backend/cuda/blas.h"
#include "backend/cuda/libraries.h"
#include "backend/gpu.h"
#include "platform/error.h"

namespace graft {
namespace cuda {
namespace {

constexpr int kOldestArchitecture = 80;

bool wants_portable_kernels() {
  const char* given = std::getenv("GRAFT_GPU_KERNELS");
  const std::string_view wanted = given != nullptr ? given : "";
  if (!wanted.empty() && wanted != "portable")
    fail_input("GRAFT_GPU_KERNELS is '{}'; set it to 'portable', or unset it", wanted);
  return !wanted.empty();
}

Gpu describe(int number) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, number), "answer");
  std::array<char, 256> name{};
  std::size_t memory = 0;
  CUuuid identity{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "tell its name");
  check(driver().cuDeviceTotalMem(&memory, device), "tell its memory");
  check(driver().cuDeviceGetUuid_v2(&identity, device), "tell its identity");
  Gpu gpu{number, name.data(),
          10 * attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          static_cast<Index>(memory)};
  std::ranges::copy(identity.bytes, gpu.identity.begin());
  gpu.has_hopper_kernels = !wants_portable_kernels() && gpu.architecture == 90;
  if (gpu.architecture < kOldestArchitecture) {
    gpu.obstacle = fmt::format("the {} is sm_{}, and graft needs sm_{} (Ampere) or later", gpu.name,
                               gpu.architecture, kOldestArchitecture);
  } else if (attribute(device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) == 0) {
    gpu.obstacle = fmt::format(
        "the {} has no memory pools; a virtual GPU gets them with unified memory", gpu.name);
  }
  return gpu;
}

}  // namespace
}  // namespace cuda

std::vector<Gpu> find_gpus() {
  int count = 0;
  cuda::check(cuda::driver().cuDeviceGetCount(&count), "answer");
  if (count == 0) fail_input("NVIDIA's driver finds no GPU");
  std::vector<Gpu> gpus;
  gpus.reserve(count);
  for (int number = 0; number < count; ++number) gpus.push_back(cuda::describe(number));
  return gpus;
}

Index free_memory_of(const Gpu& gpu) {
  const auto context = cuda::open_context(gpu);
  return cuda::free_memory_here();
}

std::string gpu_software() {
  return fmt::format("driver for CUDA {}, cuBLASLt {}", cuda::version_text(cuda::driver_version()),
                     cuda::Blas::version());
}

}  // namespace graft
