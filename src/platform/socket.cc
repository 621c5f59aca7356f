#include "platform/socket.h"

#include <dirent.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "platform/error.h"
#include "platform/open_file.h"

namespace graft {
namespace {

// False if the deadline passes first, or `stop` becomes readable.
bool await(const FileDescriptor& file, short events, Socket::Clock::time_point end, int stop = -1) {
  std::array files = {pollfd{file.get(), events}, pollfd{stop, POLLIN}};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end - Socket::Clock::now());
    const int ready =
        ::poll(files.data(), files.size(), static_cast<int>(std::max<long>(left.count(), 0)));
    if (ready >= 0 || errno != EINTR) return ready > 0 && files[0].revents != 0;
  }
}

bool must_retry() { return errno == EAGAIN || errno == EINTR; }

void switch_on(const FileDescriptor& socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket.get(), level, option, &on, sizeof on);
}

std::vector<std::uint8_t> socket_address(int socket, decltype(&::getsockname) get_name) {
  socklen_t size = sizeof(sockaddr_storage);
  std::vector<std::uint8_t> address(size);
  const bool is_known = get_name(socket, reinterpret_cast<sockaddr*>(address.data()), &size) == 0;
  address.resize(is_known ? size : 0);
  return address;
}

bool leads_to(int socket, std::span<const std::uint8_t> address) {
  sockaddr_storage peer{};
  socklen_t size = sizeof peer;
  if (::getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) != 0) return false;
  const std::size_t compared = peer.ss_family == AF_INET ? offsetof(sockaddr_in, sin_zero)
                                                         : offsetof(sockaddr_in6, sin6_scope_id);
  return address.size() >= compared && std::memcmp(&peer, address.data(), compared) == 0;
}

}  // namespace

StopFlag::StopFlag() : event_(::eventfd(0, EFD_CLOEXEC)) {
  if (!event_) fail("cannot open a socket: {}", errno_text());
}

void StopFlag::set() const { ::eventfd_write(event_.get(), 1); }

bool StopFlag::is_set() const { return await(event_, POLLIN, {}); }

Socket Socket::listen(const std::string& host, int port) {
  if (port < 0 || port > 65535) fail_input("@port must be from 0 to 65535");
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    fail_input("@host={:.200}: {}", host, ::gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  // More clients reach a name by IPv4.
  const addrinfo* address = found;
  while (address != nullptr && address->ai_family != AF_INET) address = address->ai_next;
  if (address == nullptr) address = found;
  Socket socket(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) fail("cannot open a socket: {}", errno_text());
  switch_on(socket.file_, SOL_SOCKET, SO_REUSEADDR);
  if (::bind(socket.file_.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      ::listen(socket.file_.get(), SOMAXCONN) != 0) {
    fail_input("cannot listen on {:.200} port {}: {}; choose another @host or @port", host, port,
               errno_text());
  }
  return socket;
}

Socket Socket::accept(const StopFlag& stop) const {
  while (!stop.is_set()) {
    if (!await_bytes(Clock::now() + std::chrono::hours(1), stop) || stop.is_set()) continue;
    if (Socket socket{::accept4(file_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
      switch_on(socket.file_, IPPROTO_TCP, TCP_NODELAY);
      return socket;
    }
    // Such as too many open files, which a closing connection will mend.
    if (errno != EAGAIN) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return {};
}

bool Socket::await_bytes(Clock::time_point end, const StopFlag& stop) const {
  return await(file_, POLLIN, end, stop.event_.get());
}

Socket::Received Socket::receive(std::string& bytes, Clock::time_point end) const {
  std::array<char, 1 << 16> block;
  while (await(file_, POLLIN, end)) {
    const ssize_t count = ::recv(file_.get(), block.data(), block.size(), 0);
    if (count < 0 && must_retry()) continue;
    if (count <= 0) return Received::Closed;
    bytes.append(block.data(), count);
    return Received::Bytes;
  }
  return Received::Late;
}

// A socket counts as writable only once much of its buffer is free, so a wait that runs out is
// followed by one more try, which sees a slow reader's progress.
bool Socket::send(std::string_view bytes, Clock::duration patience) const {
  for (Clock::time_point end = Clock::now() + patience; !bytes.empty();) {
    const ssize_t count = ::send(file_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes.remove_prefix(count);
      end = Clock::now() + patience;
    } else if (must_retry() && Clock::now() < end) {
      await(file_, POLLOUT, end);
    } else {
      return false;
    }
  }
  return true;
}

void Socket::end_sending() const { ::shutdown(file_.get(), SHUT_WR); }

bool Socket::peer_has_closed() const { return await(file_, POLLRDHUP, {}); }

std::vector<std::uint8_t> Socket::local_address() const {
  return socket_address(file_.get(), ::getsockname);
}
std::vector<std::uint8_t> Socket::remote_address() const {
  return socket_address(file_.get(), ::getpeername);
}

std::string numeric_host(std::span<const std::uint8_t> address) {
  sockaddr_storage socket{};
  const std::size_t size = std::min(address.size(), sizeof socket);
  std::copy_n(address.begin(), size, reinterpret_cast<std::uint8_t*>(&socket));
  std::array<char, NI_MAXHOST> host{};
  if (socket.ss_family == AF_INET || socket.ss_family == AF_INET6) {
    ::getnameinfo(reinterpret_cast<sockaddr*>(&socket), size, host.data(), host.size(), nullptr, 0,
                  NI_NUMERICHOST);
  }
  return host.data();
}

int port_of(std::span<const std::uint8_t> address) {
  constexpr std::size_t kPlace = offsetof(sockaddr_in, sin_port);
  static_assert(kPlace == offsetof(sockaddr_in6, sin6_port));
  return address[kPlace] << 8 | address[kPlace + 1];
}

void break_connections_to(std::span<const std::uint8_t> address) noexcept {
  const std::unique_ptr<DIR, int (*)(DIR*)> descriptors(::opendir("/proc/self/fd"), ::closedir);
  while (const dirent* entry = descriptors ? ::readdir(descriptors.get()) : nullptr) {
    const int number = std::atoi(entry->d_name);
    if (!leads_to(number, address)) continue;
    // Another thread may give the number to something else, but not a copy of it.
    const FileDescriptor socket(duplicate_descriptor(number));
    if (leads_to(socket.get(), address)) ::shutdown(socket.get(), SHUT_RDWR);
  }
}

std::size_t allow_open_files(std::size_t wanted) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::min(limit.rlim_max, std::max(limit.rlim_cur, wanted));
  ::setrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

}  // namespace graft
