#pragma once

#include "backend/cpu/isa.h"
#include "backend/streams.h"

namespace graft::cpu {

struct StreamKernels {
  void (*mix)(const MixStreams& op, Index row);
  void (*mix_backward)(const MixStreamsBackward& op, Index row);
};

StreamKernels stream_kernels(Isa isa);

}  // namespace graft::cpu
