// For f32, and for heads of other sizes than 128.

#include "backend/cuda/kernels/delta_sweeps.h"

namespace graft::cuda {

GRAFT_KERNEL_WITH(delta_forward_any, kDeltaThreads, 2) { sweep_forward<false>(job); }
GRAFT_KERNEL_WITH(delta_reverse_any, kDeltaThreads, 2) { sweep_reverse<false>(job); }
GRAFT_KERNEL_WITH(delta_errors_any, kDeltaThreads, 2) { sweep_errors<false>(job); }

}  // namespace graft::cuda
