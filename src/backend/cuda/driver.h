#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "platform/shared_library.h"

namespace graft::cuda {

// clang-format off
#define GRAFT_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetUuid_v2) X(cuDeviceTotalMem) \
  X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) \
  X(cuCtxSetCurrent) \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute) \
  X(cuFuncGetAttribute) X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled) \
  X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree) X(cuMemAllocAsync) X(cuMemFreeAsync) \
  X(cuMemHostAlloc) X(cuMemFreeHost) \
  X(cuMemsetD8Async) X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiate) X(cuGraphDestroy) \
  X(cuGraphLaunch) X(cuGraphExecDestroy)
// clang-format on

struct Driver {
  GRAFT_DRIVER_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
};

/// Loads and starts it on first use. Throws InputError if there is none, or no GPU.
const Driver& driver();

/// Throws Error, which says that the GPU could not do `what`.
void check(CUresult result, const char* what);

inline CUdeviceptr device_address(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

inline std::byte* as_pointer(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// A failure to let go of something has nobody to hear it.
struct Release {
  void operator()(CUstream stream) const { driver().cuStreamDestroy(stream); }
  void operator()(CUevent event) const { driver().cuEventDestroy(event); }
  void operator()(CUmodule module) const { driver().cuModuleUnload(module); }
  void operator()(CUgraph graph) const { driver().cuGraphDestroy(graph); }
  void operator()(CUgraphExec graph) const { driver().cuGraphExecDestroy(graph); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

/// It does not wait for the default stream.
Owned<CUstream> make_residual();
Owned<CUevent> make_event();

}  // namespace graft::cuda
