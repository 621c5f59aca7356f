#include "emulation/kernels.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "backend/cuda/kernels/catalog.h"
#include "emulation/device.h"
#include "emulation/pointers.h"

namespace graft::cuda {
#define GRAFT_DECLARE(name, Argument) extern "C" void graft_##name(Argument job);
GRAFT_CUDA_KERNELS(GRAFT_DECLARE)

// The bytes need not be aligned.
template <class Argument>
Argument argument_at(const std::byte* bytes) {
  Argument job;
  std::memcpy(&job, bytes, sizeof job);
  return job;
}

#define GRAFT_ENTRY(name, Argument)                                                              \
  CUfunc_st{"graft_" #name, sizeof(Argument),                                                    \
            [](const std::byte* job) { emulation::check_pointers(argument_at<Argument>(job)); }, \
            [](const std::byte* job) { graft_##name(argument_at<Argument>(job)); }},
static std::array kernels{GRAFT_CUDA_KERNELS(GRAFT_ENTRY)};
}  // namespace graft::cuda

namespace graft::emulation {

std::string_view image_at(const void* start) {
  struct Header {
    std::uint32_t magic;
    std::uint16_t version;
    std::uint16_t size;
    std::uint64_t contents;
  } header{};
  std::memcpy(&header, start, sizeof header);
  require(header.magic == 0xba55ed50 && reinterpret_cast<std::uintptr_t>(start) % 8 == 0,
          "an aligned fat binary");
  return {static_cast<const char*>(start), header.size + header.contents};
}

CUfunc_st* find_kernel(std::string_view image, std::string_view symbol) {
  const std::string entry = ".entry " + std::string(symbol) + "(";
  const auto* found =
      static_cast<const char*>(::memmem(image.data(), image.size(), entry.data(), entry.size()));
  if (found == nullptr) return nullptr;
  const std::string_view ptx = image.substr(found - image.data());
  const auto number_after = [&](std::string_view text) {
    return static_cast<unsigned>(std::atoi(&ptx.at(ptx.find(text) + text.size())));
  };
  auto* kernel = std::ranges::find(cuda::kernels, symbol, &CUfunc_st::name);
  require(kernel != cuda::kernels.end() && number_after("[") == kernel->argument_bytes,
          "both compilers to make the same of a kernel's argument");
  kernel->most_threads = number_after(".maxntid ");
  return kernel;
}

}  // namespace graft::emulation
