#include "backend/streams.h"

#include "backend/reference/loops.h"

namespace graft::reference {

std::shared_ptr<StreamOperations> make_streams(DType /*compute*/) {
  return std::make_shared<StreamOperations>();
}

}  // namespace graft::reference
