#include "server/http/listener.h"

#include <atomic>
#include <list>
#include <thread>

#include "platform/error.h"

namespace graft::server {
namespace {

// The usual limit on open files is just below what the connections need.
std::size_t make_room_for_connections() {
  constexpr std::size_t kOtherFiles = 64;
  const std::size_t limit = allow_open_files(Listener::kMaxConnections + kOtherFiles);
  return std::min(Listener::kMaxConnections, std::max(limit, 2 * kOtherFiles) - kOtherFiles);
}

struct Client {
  std::atomic<bool> done = false;
  std::jthread thread;
};

}  // namespace

Listener::Listener(const std::string& host, int port, Connection::Seconds client_timeout)
    : socket_(Socket::listen(host, port)), client_timeout_(client_timeout) {
  const std::string own = numeric_host(socket_.local_address());
  is_loopback_ = server::is_loopback(own);
  url_ = fmt::format("http://{}:{}", own.find(':') != std::string::npos ? "[" + own + "]" : own,
                     port_of(socket_.local_address()));
}

void Listener::run(const std::function<void(Connection&)>& serve, std::string_view busy_body) {
  const std::size_t max_clients = make_room_for_connections();
  BodyMemory bodies;
  std::list<Client> clients;
  while (Socket socket = socket_.accept(stop_)) {
    clients.remove_if([](const Client& client) { return client.done.load(); });
    if (clients.size() >= max_clients) {
      turn_away(socket, busy_body);
      continue;
    }
    Client& client = clients.emplace_back();
    const auto converse = [this, &serve, &bodies, &client](Socket own) {
      try {
        Connection connection(std::move(own), stop_, client_timeout_, bodies);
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

}  // namespace graft::server
