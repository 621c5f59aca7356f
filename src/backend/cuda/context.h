#pragma once

#include <memory>
#include <vector>

#include "backend/cuda/driver.h"
#include "backend/cuda/kernels/catalog.h"
#include "backend/gpu.h"

namespace graft::cuda {

int attribute(CUdevice device, CUdevice_attribute name);

/// Also points this thread's calls at it. Throws InputError if the GPU cannot be had.
std::shared_ptr<CUctx_st> open_context(const Gpu& gpu);
Index free_memory_here();

/// One GPU, with the kernels loaded. Any thread may use it.
class Context : public std::enable_shared_from_this<Context> {
 public:
  explicit Context(Gpu gpu);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  const Gpu& gpu() const { return gpu_; }
  int multiprocessors() const { return multiprocessors_; }
  /// Whether it runs the kernels that need Hopper. GRAFT_GPU_KERNELS=portable says no.
  bool on_hopper() const { return gpu_.has_hopper_kernels; }
  /// Whether a kernel may start before the last has ended: see follow_last_kernel.
  bool overlaps_launches() const { return overlaps_launches_; }
  CUfunction function(KernelId id) const { return functions_[static_cast<std::size_t>(id)]; }

  /// Points this thread's calls at it. Should that fail, so will they.
  void enter() const noexcept { driver().cuCtxSetCurrent(handle_.get()); }

  Index free_memory() const;

  /// Device memory of any contents, for what lasts. Nothing may still use it when it is freed.
  Buffer allocate(Index bytes);
  /// Zeroed host memory that the GPU copies by itself.
  Buffer allocate_pinned(Index bytes);

  /// As `check`, with the figures and the ways out if the memory is full.
  void check_allocation(CUresult result, Index bytes) const;

 private:
  void load_kernels();

  Gpu gpu_;
  std::shared_ptr<CUctx_st> handle_;
  int multiprocessors_ = 0;
  bool overlaps_launches_ = false;
  std::vector<Owned<CUmodule>> modules_;
  std::vector<CUfunction> functions_;
};

/// What nvcc made of each file of kernels. The build writes this function.
std::vector<const void*> kernel_images(bool with_hoppers);

}  // namespace graft::cuda
