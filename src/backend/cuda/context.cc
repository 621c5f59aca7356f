#include "backend/cuda/context.h"

#include <algorithm>
#include <cstring>

#include "base/units.h"
#include "platform/error.h"

namespace graft::cuda {

int attribute(CUdevice device, CUdevice_attribute name) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, name, device), "describe itself");
  return value;
}

std::shared_ptr<CUctx_st> open_context(const Gpu& gpu) {
  if (!gpu.obstacle.empty()) fail_input("{}", gpu.obstacle);
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, gpu.number), "answer");
  CUcontext handle = nullptr;
  const CUresult opened = driver().cuDevicePrimaryCtxRetain(&handle, device);
  if (opened == CUDA_ERROR_OUT_OF_MEMORY || opened == CUDA_ERROR_DEVICE_UNAVAILABLE) {
    fail_input("other programs have taken the {}; see nvidia-smi", gpu.name);
  }
  check(opened, "start");
  driver().cuCtxSetCurrent(handle);
  return {handle, [device](CUcontext /*handle*/) { driver().cuDevicePrimaryCtxRelease(device); }};
}

Index free_memory_here() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(driver().cuMemGetInfo(&free, &total), "tell its memory");
  return static_cast<Index>(free);
}

Context::Context(Gpu gpu) : gpu_(std::move(gpu)), handle_(open_context(gpu_)) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, gpu_.number), "answer");
  multiprocessors_ = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  load_kernels();
}

Context::~Context() { enter(); }

// All at once: loading one later would wait for the GPU, which may be waiting for another rank.
void Context::load_kernels() {
  for (const void* image : kernel_images(on_hopper())) {
    CUmodule module = nullptr;
    check(driver().cuModuleLoadData(&module, image), "load graft's kernels");
    modules_.emplace_back(module);
  }
#define GRAFT_KERNEL_SYMBOL(name, Argument) "graft_" #name,
  for (const char* name : {GRAFT_CUDA_KERNELS(GRAFT_KERNEL_SYMBOL)}) {
#undef GRAFT_KERNEL_SYMBOL
    const auto id = static_cast<KernelId>(functions_.size());
    if (needs_hopper(id) && !on_hopper()) break;
    CUfunction function = nullptr;
    CUresult result = CUDA_ERROR_NOT_FOUND;
    for (std::size_t i = 0; i < modules_.size() && result == CUDA_ERROR_NOT_FOUND; ++i) {
      result = driver().cuModuleGetFunction(&function, modules_[i].get(), name);
    }
    check(result, "find a kernel");
    // A kernel's own arrays count against the chip's limit too.
    int own = 0;
    check(driver().cuFuncGetAttribute(&own, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
          "describe a kernel");
    check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      shared_limit(id) - own),
          "give a kernel its shared memory");
    functions_.push_back(function);
  }
  // A chip that gets its code from the oldest PTX has kernels that do not wait.
  int source = 0;
  check(driver().cuFuncGetAttribute(&source, CU_FUNC_ATTRIBUTE_PTX_VERSION, functions_.front()),
        "describe a kernel");
  overlaps_launches_ = source >= 90;
}

Index Context::free_memory() const {
  enter();
  return free_memory_here();
}

void Context::check_allocation(CUresult result, Index bytes) const {
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return check(result, "allocate memory");
  fail(
      "the {} is out of memory: {} more is needed, and {} of {} is free. See nvidia-smi for other "
      "programs; a model takes less with @quantize, and @device=cpu takes none",
      gpu_.name, format_bytes_rounded_up(bytes), format_bytes(free_memory()),
      format_bytes(gpu_.memory));
}

Buffer Context::allocate(Index bytes) {
  enter();
  CUdeviceptr address = 0;
  check_allocation(driver().cuMemAlloc(&address, bytes), bytes);
  return {as_pointer(address), [self = shared_from_this()](std::byte* memory) {
            self->enter();
            driver().cuMemFree(device_address(memory));
          }};
}

Buffer Context::allocate_pinned(Index bytes) {
  enter();
  void* address = nullptr;
  const CUresult result = driver().cuMemHostAlloc(&address, std::max<Index>(bytes, 1), 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail("cannot pin {} of the host's memory for the GPU", format_bytes_rounded_up(bytes));
  }
  check(result, "pin memory");
  std::memset(address, 0, bytes);
  return {static_cast<std::byte*>(address), [self = shared_from_this()](std::byte* memory) {
            self->enter();
            driver().cuMemFreeHost(memory);
          }};
}

}  // namespace graft::cuda
