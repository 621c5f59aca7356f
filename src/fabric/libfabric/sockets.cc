#include "fabric/libfabric/sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

namespace graft::fabric {
namespace {

bool leads_to(int socket, const Address& address) {
  sockaddr_storage peer{};
  socklen_t size = sizeof peer;
  if (::getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) != 0) return false;
  const std::size_t compared = peer.ss_family == AF_INET ? offsetof(sockaddr_in, sin_zero)
                                                         : offsetof(sockaddr_in6, sin6_scope_id);
  return address.size() >= compared && std::memcmp(&peer, address.data(), compared) == 0;
}

}  // namespace

void break_connections_to(const Address& address) noexcept {
  DIR* descriptors = ::opendir("/proc/self/fd");
  if (descriptors == nullptr) return;
  while (const dirent* entry = ::readdir(descriptors)) {
    const int number = std::atoi(entry->d_name);
    if (!leads_to(number, address)) continue;
    // Another thread may give the number to something else, but not a copy of it.
    const int socket = ::fcntl(number, F_DUPFD_CLOEXEC, 0);
    if (socket < 0) continue;
    if (leads_to(socket, address)) ::shutdown(socket, SHUT_RDWR);
    ::close(socket);
  }
  ::closedir(descriptors);
}

}  // namespace graft::fabric
