#include "backend/experts.h"

#include "backend/cpu/groups.h"

namespace graft::cpu {

std::shared_ptr<ExpertOperations> make_experts(const Device& /*device*/) {
  return std::make_shared<ExpertOperations>();
}

}  // namespace graft::cpu
