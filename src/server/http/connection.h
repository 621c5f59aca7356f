#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "graft/error.h"
#include "platform/socket.h"

namespace graft::server {

inline constexpr std::size_t kMaxHeaderBytes = 16 << 10;
inline constexpr std::size_t kMaxBodyBytes = 8 << 20;

/// Refuses a request with this status. `param` names the request's field that is at fault.
class HttpError : public Error {
 public:
  HttpError(int http_status, const std::string& message, std::string field = {},
            std::string error_code = {})
      : Error(message), status(http_status), param(std::move(field)), code(std::move(error_code)) {}

  int status;
  std::string param;
  std::string code;
};

/// Nothing more can be said on the connection.
class ClientGone : public Error {
 public:
  ClientGone() : Error("the client has gone") {}
};

struct RequestHead {
  std::string method;
  /// Without the query, and with its escapes decoded.
  std::string path;
  /// By their names in lower case.
  std::map<std::string, std::string, std::less<>> headers;

  std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found != headers.end() ? std::string_view(found->second) : std::string_view();
  }
};

/// Bounds the memory of the requests that are being read, parsed and tokenised: large ones take
/// turns. Any thread may call it.
class BodyMemory {
 public:
  /// A body up to this size needs no reservation, and so never waits for another.
  static constexpr std::size_t kFreeBytes = 16 << 10;

  BodyMemory();

  /// Room to work on a body of that size, for as long as the result lives. Null at the deadline.
  std::shared_ptr<void> take(std::size_t body_bytes,
                             std::chrono::steady_clock::time_point deadline);

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::size_t taken_ = 0;
};

/// One client's HTTP/1.1 connection, used by one thread. A request must arrive within the timeout,
/// and an answer may stand still for as long.
class Connection {
 public:
  using Seconds = std::chrono::duration<double>;

  /// `stop` is set when the server takes no more requests. It and `memory` must outlive this.
  Connection(Socket socket, const StopFlag& stop, Seconds timeout, BodyMemory& memory);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  /// Nothing if the connection is over. Both throw HttpError for what is malformed, too large or
  /// too slow.
  std::optional<RequestHead> read_head();
  std::string read_body();
  /// Says that the body and all that was made of it are freed. The next request implies it.
  void release_body() { reserved_.reset(); }

  void respond(int status, std::string_view content_type, std::string_view body);

  /// Sends a server-sent event, and before the first the response's head.
  void send_event(std::string_view data);
  void end_events();
  bool sends_events() const { return sends_events_; }

  /// IP addresses.
  std::string local_host() const;
  std::string remote_host() const;

  /// Throws ClientGone if the client has closed its side.
  void check_present() const;

 private:
  struct Parser;
  using Deadline = std::chrono::steady_clock::time_point;

  Deadline deadline() const;
  bool await_request();
  void parse_until(bool (*is_done)(const Parser&));
  void await_body_memory();
  void receive();
  void send(std::string_view bytes);
  std::string head_of(int status, std::string_view content_type);

  Socket socket_;
  const StopFlag& stop_;
  Seconds timeout_;
  BodyMemory& memory_;
  std::shared_ptr<void> reserved_;
  std::string received_;
  std::unique_ptr<Parser> parser_;
  Deadline request_deadline_;
  bool stays_open_ = true;
  bool sends_events_ = false;
};

/// Of an IP address.
inline bool is_loopback(std::string_view host) { return host.starts_with("127.") || host == "::1"; }

/// Answers a connection that there is no room for, without waiting.
void turn_away(const Socket& socket, std::string_view json_body);

}  // namespace graft::server
