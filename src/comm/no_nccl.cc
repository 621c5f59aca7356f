#include "comm/gpu_links.h"
#include "platform/error.h"

namespace graft {

void require_nccl() { fail_input("this build of graft has no CUDA backend, and so no NCCL"); }

std::unique_ptr<Communicator> connect_gpus(const RankGroup& /*group*/, Backend& /*backend*/,
                                           Pattern /*pattern*/, Index& /*received_bytes*/) {
  require_nccl();
  return nullptr;
}

}  // namespace graft
