#pragma once

#include "backend/cuda/kernels/flash_backward.h"
#include "backend/cuda/kernels/flash_forward.h"

/// The three kernels for heads of up to `width` values.
#define GRAFT_FLASH_KERNELS(name, width, hopper)                                                 \
  GRAFT_KERNEL_WITH(name##_##width, (FlashShape<FlashPass::Forward, width, hopper>::kThreads),   \
                    1) {                                                                         \
    flash_forward<width, hopper>(job);                                                           \
  }                                                                                              \
  GRAFT_KERNEL_WITH(name##_queries_##width,                                                      \
                    (FlashShape<FlashPass::Queries, width, hopper>::kThreads), 1) {              \
    flash_query_gradient<width, hopper>(job);                                                    \
  }                                                                                              \
  GRAFT_KERNEL_WITH(name##_keys_##width, (FlashShape<FlashPass::Keys, width, hopper>::kThreads), \
                    1) {                                                                         \
    flash_key_gradient<width, hopper>(job);                                                      \
  }
