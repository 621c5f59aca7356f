#include "fabric/transport.h"
#include "platform/error.h"

namespace graft::fabric {
namespace {

[[noreturn]] void refuse() {
  fail_input(
      "this build cannot move adapters between processes; install libfabric (Debian's "
      "libfabric-dev) and build again");
}

}  // namespace

std::vector<std::string> find_providers(Fabric /*kind*/) { refuse(); }

std::shared_ptr<Domain> open_domain(const std::string& /*provider*/,
                                    const std::string& /*local_host*/) {
  refuse();
}

std::string host_of(const std::string& /*provider*/, const Address& /*address*/) { refuse(); }

}  // namespace graft::fabric
