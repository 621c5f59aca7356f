#include "backend/experts.h"

#include "backend/reference/loops.h"

namespace graft::reference {

std::shared_ptr<ExpertOperations> make_experts(DType /*compute*/) {
  return std::make_shared<ExpertOperations>();
}

}  // namespace graft::reference
