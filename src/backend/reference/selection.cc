#include "backend/selection.h"

#include "backend/reference/loops.h"

namespace graft::reference {

std::shared_ptr<SelectionOperations> make_selection(DType /*compute*/) {
  return std::make_shared<SelectionOperations>();
}

}  // namespace graft::reference
