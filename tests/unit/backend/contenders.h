#pragma once

// The backends that are compared with the reference: the CPU's with each instruction set or, if
// GRAFT_TEST_DEVICE is cuda, the first GPU's.

#include <memory>
#include <vector>

#include "backend/backend.h"

namespace graft::testing {

/// Two that must give the same bits. On the CPU they have one thread and three.
struct Contender {
  std::shared_ptr<Backend> first;
  std::shared_ptr<Backend> second;
};

bool tests_gpu();

/// Shared by all cases, so that each meets what the others left in a backend's scratch memory.
const std::vector<Contender>& contenders(DType compute);

/// Lets them use these whole pages of the host in place, while the result lives.
Buffer open_to_contenders(std::span<std::byte> pages);

/// Waits for its operations.
inline void finish(Backend& backend) { backend.download({}, {}); }

}  // namespace graft::testing
