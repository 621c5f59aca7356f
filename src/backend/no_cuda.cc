#include "backend/gpu.h"
#include "platform/error.h"

namespace graft {
namespace {

[[noreturn]] void refuse() {
  fail_input(
      "this build of graft has no CUDA backend; take its manylinux wheel, or install the CUDA "
      "toolkit (12 or later, with nvcc, cuBLAS and NCCL's header) and build again");
}

}  // namespace

std::vector<Gpu> find_gpus() { refuse(); }
Index free_memory_of(const Gpu& /*gpu*/) { refuse(); }
std::string gpu_software() { refuse(); }
std::unique_ptr<Backend> make_cuda_backend(DType /*compute_type*/, const Gpu& /*gpu*/) { refuse(); }

}  // namespace graft
