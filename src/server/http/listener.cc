#include "server/http/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <list>
#include <thread>

#include "platform/error.h"

namespace graft::server {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

Addresses resolve(const std::string& host, int port) {
  if (port < 0 || port > 65535) fail_input("@port must be from 0 to 65535");
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    fail_input("@host={:.200}: {}", host, ::gai_strerror(error));
  }
  return {found, ::freeaddrinfo};
}

// More clients reach a name by IPv4.
const addrinfo& preferred(const addrinfo& first) {
  for (const addrinfo* address = &first; address != nullptr; address = address->ai_next) {
    if (address->ai_family == AF_INET) return *address;
  }
  return first;
}

void switch_on(const FileDescriptor& socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket.get(), level, option, &on, sizeof on);
}

// The usual limit on open files is just below what the connections need.
std::size_t make_room_for_connections() {
  constexpr rlim_t kOtherFiles = 64;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur =
      std::min(limit.rlim_max, std::max(limit.rlim_cur, Listener::kMaxConnections + kOtherFiles));
  ::setrlimit(RLIMIT_NOFILE, &limit);
  return std::min(Listener::kMaxConnections,
                  std::max(limit.rlim_cur, 2 * kOtherFiles) - kOtherFiles);
}

struct Client {
  std::atomic<bool> done = false;
  std::jthread thread;
};

}  // namespace

Listener::Listener(const std::string& host, int port, Connection::Seconds client_timeout)
    : stop_(::eventfd(0, EFD_CLOEXEC)), client_timeout_(client_timeout) {
  const Addresses addresses = resolve(host, port);
  const addrinfo& address = preferred(*addresses);
  socket_ =
      FileDescriptor(::socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket_ || !stop_) fail("cannot open a socket: {}", errno_text());
  switch_on(socket_, SOL_SOCKET, SO_REUSEADDR);
  if (::bind(socket_.get(), address.ai_addr, address.ai_addrlen) != 0 ||
      ::listen(socket_.get(), SOMAXCONN) != 0) {
    fail_input("cannot listen on {:.200} port {}: {}; choose another @host or @port", host, port,
               errno_text());
  }

  sockaddr_storage bound{};
  socklen_t size = sizeof bound;
  ::getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&bound), &size);
  std::array<char, NI_MAXHOST> number{};
  std::array<char, NI_MAXSERV> service{};
  ::getnameinfo(reinterpret_cast<sockaddr*>(&bound), size, number.data(), number.size(),
                service.data(), service.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  const std::string own = number.data();
  is_loopback_ = server::is_loopback(own);
  url_ = fmt::format("http://{}:{}", address.ai_family == AF_INET6 ? "[" + own + "]" : own,
                     service.data());
}

// Absent once the server is to stop.
FileDescriptor Listener::accept_next() const {
  while (true) {
    std::array<pollfd, 2> files = {pollfd{socket_.get(), POLLIN}, pollfd{stop_.get(), POLLIN}};
    ::poll(files.data(), files.size(), -1);
    if (files[1].revents != 0) return {};
    FileDescriptor socket(::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket) return socket;
    // Such as too many open files, which a closing connection will mend.
    if (errno != EAGAIN) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void Listener::run(const std::function<void(Connection&)>& serve, std::string_view busy_body) {
  const std::size_t max_clients = make_room_for_connections();
  BodyMemory bodies;
  std::list<Client> clients;
  while (FileDescriptor socket = accept_next()) {
    clients.remove_if([](const Client& client) { return client.done.load(); });
    if (clients.size() >= max_clients) {
      turn_away(socket, busy_body);
      continue;
    }
    switch_on(socket, IPPROTO_TCP, TCP_NODELAY);
    Client& client = clients.emplace_back();
    const auto converse = [this, &serve, &bodies, &client](FileDescriptor own) {
      try {
        Connection connection(std::move(own), stop_.get(), client_timeout_, bodies);
        serve(connection);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // There is nobody left to tell.
      }
      client.done = true;
    };
    try {
      client.thread = std::jthread(converse, std::move(socket));
    } catch (const std::system_error&) {
      client.done = true;
    }
  }
  socket_ = {};
}

void Listener::stop() const { ::eventfd_write(stop_.get(), 1); }

}  // namespace graft::server
