#include "backend/cuda/kernels/flash_kernels.h"

namespace graft::cuda {

GRAFT_FLASH_KERNELS(hopper_flash, 64, true)
GRAFT_FLASH_KERNELS(hopper_flash, 128, true)
GRAFT_FLASH_KERNELS(hopper_flash, 256, true)

}  // namespace graft::cuda
