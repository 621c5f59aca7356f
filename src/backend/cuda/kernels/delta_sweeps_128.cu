#include "backend/cuda/kernels/delta_sweeps.h"

namespace graft::cuda {

GRAFT_KERNEL_WITH(delta_forward_128, kDeltaThreads, 2) { sweep_forward<true>(job); }
GRAFT_KERNEL_WITH(delta_reverse_128, kDeltaThreads, 2) { sweep_reverse<true>(job); }
GRAFT_KERNEL_WITH(delta_errors_128, kDeltaThreads, 2) { sweep_errors<true>(job); }

}  // namespace graft::cuda
