#pragma once

#include "fabric/transport.h"

namespace graft::fabric {

/// Shuts down this process's TCP connections to `address`, a sockaddr. libfabric does not tell
/// which socket is an endpoint's, so other reads from that peer fail too.
void break_connections_to(const Address& address) noexcept;

}  // namespace graft::fabric
