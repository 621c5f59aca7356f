#include "backend/streams.h"

#include "backend/cpu/groups.h"

namespace graft::cpu {

std::shared_ptr<StreamOperations> make_streams(const Device& /*device*/) {
  return std::make_shared<StreamOperations>();
}

}  // namespace graft::cpu
