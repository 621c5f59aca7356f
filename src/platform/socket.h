#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "platform/file.h"

namespace graft {

/// Once set, it ends every wait that it is given to.
class StopFlag {
 public:
  StopFlag();
  void set() const;
  bool is_set() const;

 private:
  friend class Socket;
  FileDescriptor event_;
};

/// A TCP socket, each of whose waits has an end.
class Socket {
 public:
  using Clock = std::chrono::steady_clock;
  enum class Received { Bytes, Late, Closed };

  Socket() = default;
  explicit operator bool() const { return file_.get() >= 0; }

  /// Throws InputError if the address is unknown or taken.
  static Socket listen(const std::string& host, int port);
  /// Absent once `stop` is set.
  Socket accept(const StopFlag& stop) const;

  /// Whether there is something to receive before `end` or `stop`.
  bool await_bytes(Clock::time_point end, const StopFlag& stop) const;
  /// Appends what comes next. What is there already is never late.
  Received receive(std::string& bytes, Clock::time_point end) const;
  /// False if the peer has gone, or has taken nothing for `patience`.
  bool send(std::string_view bytes, Clock::duration patience) const;
  void end_sending() const;
  bool peer_has_closed() const;

  /// As sockaddrs. A peer that has gone has none.
  std::vector<std::uint8_t> local_address() const;
  std::vector<std::uint8_t> remote_address() const;

 private:
  explicit Socket(int descriptor) : file_(descriptor) {}

  FileDescriptor file_;
};

/// Of a sockaddr. Empty if that is no IP address.
std::string numeric_host(std::span<const std::uint8_t> address);
/// Of an IP address's sockaddr.
int port_of(std::span<const std::uint8_t> address);

/// Shuts down this process's TCP connections to that sockaddr.
void break_connections_to(std::span<const std::uint8_t> address) noexcept;

/// Raises the limit on open files towards `wanted`, and gives the new one.
std::size_t allow_open_files(std::size_t wanted);

}  // namespace graft
