// A stand-in for libcuda.so.1, with the calls that Graft makes, as cuda.h documents them.
//
// GRAFT_EMULATED_GPUS, _ARCHITECTURE, _MEMORY and _DRIVER describe the machine. _BROKEN names a
// kernel that does nothing, and _TRACE a file for a line on each launch, allocation and wait.
// _LOADING and _BLAS_START are the errors that loading kernels and starting cuBLASLt end in.

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <cstdio>
#include <cstring>
#include <memory>

#include "emulation/blocks.h"
#include "emulation/device.h"
#include "emulation/kernels.h"

using namespace graft::emulation;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
struct CUctx_st {
  int gpu;
};
struct CUmod_st {
  std::string_view image;
};
struct CUevent_st {
  std::shared_ptr<bool> reached = std::make_shared<bool>(true);
};
struct CUgraph_st {
  std::vector<Work> steps;
};
struct CUgraphExec_st {
  std::shared_ptr<std::vector<Work>> steps;
};

namespace {

#define REQUIRE_CONTEXT() \
  if (current_gpu() < 0) return CUDA_ERROR_INVALID_CONTEXT

std::byte* pointer(CUdeviceptr address) { return std::bit_cast<std::byte*>(address); }

long architecture() { return setting("ARCHITECTURE", 90); }

template <class Action>
CUresult later(CUstream stream, Action action) {
  REQUIRE_CONTEXT();
  enqueue(stream, [action = std::move(action)] {
    action();
    return true;
  });
  return CUDA_SUCCESS;
}

template <class Object>
CUresult destroy(Object* object) {
  delete object;
  return CUDA_SUCCESS;
}

CUresult take_memory(CUdeviceptr* address, std::size_t bytes, CUstream stream) {
  REQUIRE_CONTEXT();
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  trace("allocate");
  *address = std::bit_cast<CUdeviceptr>(allocate(bytes, stream));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void wait_for_device() {
  trace("wait", "device");
  finish_all();
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) {
  return setting("GPUS", 1) > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = static_cast<int>(setting("DRIVER", CUDA_VERSION));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(setting("GPUS", 1));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int number) {
  *device = number;
  return number >= 0 && number < setting("GPUS", 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, size, "emulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* identity, CUdevice device) {
  *identity = {{static_cast<char>(device + 1)}};
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  *bytes = total_memory();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice /*device*/) {
  switch (name) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *value = static_cast<int>(architecture() / 10);
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      *value = static_cast<int>(architecture() % 10);
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      *value = 24;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      *value = 1;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  static std::array<CUctx_st, 64> contexts{};
  contexts.at(device).gpu = device;
  *context = &contexts.at(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) { return CUDA_SUCCESS; }

CUresult cuCtxSetCurrent(CUcontext context) {
  current_gpu() = context != nullptr ? context->gpu : -1;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  REQUIRE_CONTEXT();
  if (const long result = setting("LOADING", 0)) return static_cast<CUresult>(result);
  const bool is_hoppers = image_at(image).find(".target sm_90a") != std::string_view::npos;
  if (is_hoppers ? architecture() != 90 : architecture() < 80) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *module = new CUmod_st{image_at(image)};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = find_kernel(module->image, name);
  return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  // sm_86 has the least.
  const int max_bytes = ((architecture() == 90 ? 227 : 99) << 10) - function->static_shared_bytes;
  if (name != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > max_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  function->max_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction function) {
  if (name == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) {
    *value = function->static_shared_bytes;
    return CUDA_SUCCESS;
  }
  *value = architecture() >= 90 ? 90 : 80;
  return name == CU_FUNC_ATTRIBUTE_PTX_VERSION ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** /*extra*/) {
  const uint3 grid{config->gridDimX, config->gridDimY, config->gridDimZ};
  const uint3 block{config->blockDimX, config->blockDimY, config->blockDimZ};
  const unsigned shared_bytes = config->sharedMemBytes;
  unsigned cluster = 1;
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (architecture() < 90) return CUDA_ERROR_NOT_SUPPORTED;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      cluster = attribute.value.clusterDim.x;
  }
  if (grid.x == 0 || grid.x % cluster != 0 || grid.y - 1 >= 65535 || grid.z - 1 >= 65535 ||
      block.x * block.y * block.z - 1 >= function->max_threads ||
      shared_bytes > function->max_shared_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const std::string_view name = function->name.substr(std::strlen("graft_"));
  trace("launch", name);
  static const char* const kBroken = std::getenv("GRAFT_EMULATED_BROKEN");
  if (kBroken != nullptr && name == kBroken) return CUDA_SUCCESS;
  const auto* first = static_cast<const std::byte*>(arguments[0]);
  std::vector<std::byte> argument(first, first + function->argument_bytes);
  return later(config->hStream, [=, argument = std::move(argument)] {
    function->check(argument.data());
    run_grid(grid, block, cluster, shared_bytes, [&] { function->run(argument.data()); });
  });
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  REQUIRE_CONTEXT();
  *free = free_memory();
  *total = total_memory();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return take_memory(address, bytes, nullptr);
}

CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t bytes, CUstream stream) {
  return take_memory(address, bytes, stream);
}

CUresult cuMemFree(CUdeviceptr address) {
  REQUIRE_CONTEXT();
  wait_for_device();
  release(pointer(address), nullptr);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  REQUIRE_CONTEXT();
  release(pointer(address), stream);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  REQUIRE_CONTEXT();
  trace("allocate", "pinned");
  if (::posix_memalign(address, 256, bytes) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  std::memset(*address, 0xff, bytes);
  add_host_memory(*address, bytes, HostKind::Pinned);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  REQUIRE_CONTEXT();
  wait_for_device();
  remove_host_memory(address);
  std::free(address);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* address, std::size_t bytes, unsigned /*flags*/) {
  REQUIRE_CONTEXT();
  add_host_memory(address, bytes, HostKind::Mapped);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* address) {
  REQUIRE_CONTEXT();
  remove_host_memory(address);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, std::size_t bytes,
                         CUstream stream) {
  return later(stream, [=] {
    require_on_device(pointer(address), bytes);
    std::memset(pointer(address), value, bytes);
  });
}

// Pinned memory is read when the copy runs. Other memory is read before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  const auto* first = static_cast<const std::byte*>(from);
  const bool pinned = is_pinned(from, bytes);
  trace("upload", pinned ? "pinned" : "pageable");
  std::vector<std::byte> kept(first, pinned ? first : first + bytes);
  return later(stream, [=, kept = std::move(kept)] {
    require_on_device(pointer(to), bytes);
    std::memcpy(pointer(to), pinned ? first : kept.data(), bytes);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  const bool pinned = is_pinned(to, bytes);
  trace("download", pinned ? "pinned" : "pageable");
  const CUresult result = later(stream, [=] {
    require_on_device(pointer(from), bytes);
    std::memcpy(to, pointer(from), bytes);
  });
  return pinned || result != CUDA_SUCCESS ? result : cuStreamSynchronize(stream);
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  REQUIRE_CONTEXT();
  *stream = open_stream();
  return CUDA_SUCCESS;
}

// Its work still runs.
CUresult cuStreamDestroy(CUstream /*stream*/) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
  const auto reached = std::make_shared<bool>();
  const CUresult result = later(stream, [=] { *reached = true; });
  if (result != CUDA_SUCCESS) return result;
  trace("wait", "stream");
  run_until([&] { return *reached; });
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  REQUIRE_CONTEXT();
  with_lock([&] { enqueue(stream, [reached = event->reached] { return *reached; }); });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  REQUIRE_CONTEXT();
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return destroy(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const auto reached = std::make_shared<bool>();
  with_lock([&] {
    require(!stream->captured, "no event in a graph");
    event->reached = reached;
  });
  return later(stream, [=] { *reached = true; });
}

CUresult cuEventSynchronize(CUevent event) {
  REQUIRE_CONTEXT();
  std::shared_ptr<bool> reached;
  with_lock([&] { reached = event->reached; });
  trace("wait", "event");
  run_until([&] { return *reached; });
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  with_lock([&] { stream->captured.emplace(); });
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  with_lock(
      [&] { *graph = new CUgraph_st{std::exchange(stream->captured, std::nullopt).value()}; });
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  trace("graph", "built");
  *executable = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->steps)};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  trace("graph", "run");
  return later(stream, [steps = executable->steps] {
    for (const Work& step : *steps) require(step(), "a graph of kernels alone");
  });
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable); }
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
