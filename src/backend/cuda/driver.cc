#include "backend/cuda/driver.h"

#include "backend/cuda/libraries.h"
#include "backend/gpu.h"
#include "platform/error.h"

namespace graft::cuda {
namespace {

std::string error_text(const Driver& functions, CUresult result) {
  const char* text = nullptr;
  functions.cuGetErrorString(result, &text);
  return text != nullptr ? text : fmt::format("error {}", static_cast<int>(result));
}

Driver load() {
  constexpr int kMajor = CUDA_VERSION / 1000;
  const std::string needed = fmt::format("CUDA {} or later{}", kMajor,
                                         kMajor == 12   ? " (from release 525)"
                                         : kMajor == 13 ? " (from release 580)"
                                                        : "");
  const SharedLibrary library({kGpuDriver},
                              "a GPU needs NVIDIA's driver; install one for " + needed);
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
        "NVIDIA's driver is for CUDA {}; install one for {}{}", version_text(version), needed,
        version / 1000 >= kOldestCuda ? ", or take graft's manylinux wheel, which runs on this one"
                                      : "");
  }
  return functions;
}

}  // namespace

const Driver& driver() {
  static const Driver kLoaded = load();
  return kLoaded;
}

void check(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const std::string failure =
      fmt::format("the GPU failed to {}: {}", what, error_text(driver(), result));
  switch (result) {
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
      // A driver runs the machine code of a later minor version, but does not compile its PTX.
      if (driver_version() / 10 < CUDA_VERSION / 10) {
        fail_input("{}; NVIDIA's driver is for CUDA {}, so install one for {} or later", failure,
                   version_text(driver_version()), version_text(CUDA_VERSION));
      }
      fail_input("{}; build graft with a CUDA toolkit that knows this GPU", failure);
    case CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
      fail_input("{}; install the driver's libnvidia-ptxjitcompiler", failure);
    default:
      fail("{}", failure);
  }
}

Owned<CUstream> make_residual() {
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
