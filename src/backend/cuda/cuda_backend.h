#pragma once

#include "backend/cuda/queue.h"

namespace graft::cuda {

/// The queue of a backend that make_cuda_backend gave.
const std::shared_ptr<Queue>& queue_of(Backend& backend);

}  // namespace graft::cuda
