#include "backend/cuda/kernels/flash_kernels.h"

namespace graft::cuda {

GRAFT_FLASH_KERNELS(flash, 64, false)
GRAFT_FLASH_KERNELS(flash, 128, false)
GRAFT_FLASH_KERNELS(flash, 256, false)

}  // namespace graft::cuda
