#include "backend/recurrence.h"

#include "backend/cpu/groups.h"

namespace graft::cpu {

std::shared_ptr<RecurrentOperations> make_recurrence(const Device& /*device*/) {
  return std::make_shared<RecurrentOperations>();
}

}  // namespace graft::cpu
