#include "backend/gpu.h"

#include <cstdlib>
#include <fstream>

#include "platform/shared_library.h"

namespace graft {
namespace {

bool has_nvidia_card() {
  const auto word = [](const Path& file) {
    std::string text;
    std::ifstream(file) >> text;
    return text;
  };
  std::error_code none;
  for (const Path& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", none)) {
    // That class is displays and 3D controllers. NVIDIA also makes bridges.
    if (word(device / "vendor") == "0x10de" && word(device / "class").starts_with("0x03"))
      return true;
  }
  return false;
}

}  // namespace

bool may_have_gpu() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool hidden = visible != nullptr && (*visible == '\0' || *visible == '-');
  return !hidden && (SharedLibrary::loads(kGpuDriver) || has_nvidia_card());
}

}  // namespace graft
