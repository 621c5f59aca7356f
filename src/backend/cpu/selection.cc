#include "backend/selection.h"

#include "backend/cpu/groups.h"

namespace graft::cpu {

std::shared_ptr<SelectionOperations> make_selection(const Device& /*device*/) {
  return std::make_shared<SelectionOperations>();
}

}  // namespace graft::cpu
