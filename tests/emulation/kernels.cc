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

// Far quicker than string_view's own search.
static std::string_view from_first(std::string_view text, std::string_view part) {
  const auto* found =
      static_cast<const char*>(::memmem(text.data(), text.size(), part.data(), part.size()));
  return text.substr(found != nullptr ? found - text.data() : text.size());
}

// Of the arrays that are declared before the kernel ends, those that it names.
static int static_shared_bytes(std::string_view image, std::string_view from_entry) {
  const std::size_t after = from_first(from_entry, "\n}\n\n").size();
  image.remove_suffix(after);
  from_entry.remove_suffix(after);
  int bytes = 0;
  while (!(image = from_first(image, ".shared .align ")).empty()) {
    const std::size_t end = image.find('[');
    const std::size_t name = image.rfind(' ', end) + 1;
    if (!from_first(from_entry, image.substr(name, end - name)).empty())
      bytes += std::atoi(&image.at(end + 1));
    image.remove_prefix(end);
  }
  return bytes;
}

CUfunc_st* find_kernel(std::string_view image, std::string_view symbol) {
  const std::string_view ptx = from_first(image, ".entry " + std::string(symbol) + "(");
  if (ptx.empty()) return nullptr;
  const auto number_after = [&](std::string_view text) {
    return static_cast<unsigned>(std::atoi(&ptx.at(ptx.find(text) + text.size())));
  };
  auto* kernel = std::ranges::find(cuda::kernels, symbol, &CUfunc_st::name);
  require(kernel != cuda::kernels.end() && number_after("[") == kernel->argument_bytes,
          "both compilers to make the same of a kernel's argument");
  kernel->static_shared_bytes = static_shared_bytes(image, ptx);
  kernel->max_threads = number_after(".maxntid ");
  return kernel;
}

}  // namespace graft::emulation
