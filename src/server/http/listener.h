#pragma once

#include <functional>
#include <string>

#include "server/http/connection.h"

namespace graft::server {

/// A listening socket. Each connection gets a thread, which sleeps while its answer is made.
class Listener {
 public:
  static constexpr std::size_t kMaxConnections = 1024;

  /// Throws InputError if the address is unknown or taken.
  Listener(const std::string& host, int port, Connection::Seconds client_timeout);

  bool is_loopback() const { return is_loopback_; }
  /// Such as "127.0.0.1:8000".
  std::string address() const { return url_.substr(url_.find("//") + 2); }
  const std::string& url() const { return url_; }

  /// Returns after `stop`, once every `serve` has. `busy_body` answers a connection too many.
  void run(const std::function<void(Connection&)>& serve, std::string_view busy_body);
  void stop() const { stop_.set(); }

 private:
  Socket socket_;
  StopFlag stop_;
  Connection::Seconds client_timeout_;
  bool is_loopback_ = false;
  std::string url_;
};

}  // namespace graft::server
