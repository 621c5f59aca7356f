#include "backend/reference/recurrence.h"

#include "backend/reference/loops.h"

namespace graft::reference {

std::shared_ptr<RecurrentOperations> make_recurrence(DType /*compute*/) {
  return std::make_shared<RecurrentLoops>();
}

}  // namespace graft::reference
