#include "backend/cuda/driver.h"

#include <cstdlib>

#include "base/error.h"

namespace graft::cuda {
namespace {

std::string error_text(const Driver& functions, CUresult result) {
  const char* text = nullptr;
  functions.cuGetErrorString(result, &text);
  return text != nullptr ? text : fmt::format("error {}", static_cast<int>(result));
}

Driver load() {
  constexpr int kMajor = CUDA_VERSION / 1000;
  const SharedLibrary library(
      kDriverLibrary, {}, fmt::format("a GPU needs NVIDIA's driver, for CUDA {} or later", kMajor));
  Driver functions;
  GRAFT_DRIVER_FUNCTIONS(GRAFT_BIND_FUNCTION)
  const CUresult started = functions.cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE) {
    fail_input("NVIDIA's driver finds no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  if (started != CUDA_SUCCESS) {
    fail_input("NVIDIA's driver does not start ({}); see nvidia-smi",
               error_text(functions, started));
  }
  int version = 0;
  functions.cuDriverGetVersion(&version);
  if (version / 1000 < kMajor) {
    fail_input(
        "NVIDIA's driver is for CUDA {}.{}, and this build of graft needs {} or later; update the "
        "driver, or build with an older toolkit",
        version / 1000, version % 1000 / 10, kMajor);
  }
  return functions;
}

}  // namespace

const Driver& driver() {
  static const Driver kLoaded = load();
  return kLoaded;
}

void check(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS) fail("the GPU failed to {}: {}", what, error_text(driver(), result));
}

std::vector<Path> toolkit_folders() {
  const char* home = std::getenv("CUDA_HOME");
  const Path toolkit = home != nullptr ? home : "/usr/local/cuda";
  return {toolkit / "lib64", toolkit / "lib", GRAFT_TOOLKIT "/lib64", GRAFT_TOOLKIT "/lib"};
}

Owned<CUstream> make_stream() {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "make a stream");
  return Owned<CUstream>(stream);
}

Owned<CUevent> make_event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event");
  return Owned<CUevent>(event);
}

}  // namespace graft::cuda
