#pragma once

#include "backend/profile.h"
#include "graft/train_options.h"

namespace graft {

/// A profile as the public API has it, longest first, with what is left of `seconds` last. On a CPU
/// with these `threads` it measures the peaks, which takes about a second each; 0 is for a GPU.
std::vector<OperationTime> list_times(const Profile& profile, double seconds, DType compute,
                                      int threads);

}  // namespace graft
