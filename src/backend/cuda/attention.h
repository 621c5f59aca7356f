#pragma once

#include "backend/cuda/launcher.h"

namespace graft::cuda {

void attend(Launcher& gpu, Attention op);
void attend_backward(Launcher& gpu, AttentionBackward op);

}  // namespace graft::cuda
