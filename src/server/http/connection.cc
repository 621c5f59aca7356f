#include "server/http/connection.h"

#include <fmt/core.h>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include <algorithm>
#include <charconv>

#include "base/strings.h"
#include "platform/process.h"

namespace graft::server {
namespace {

namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;

// Longer than clients keep an idle connection, so that none is closed under a request.
constexpr std::chrono::seconds kIdleTime{75};
constexpr std::chrono::seconds kLingerTime{2};

std::string path_of(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (std::size_t at = 0; at < target.size(); ++at) {
    const char* digits = target.data() + at + 1;
    std::uint8_t byte = 0;
    const bool is_escape = target[at] == '%' && at + 2 < target.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    path += is_escape ? static_cast<char>(byte) : target[at];
    if (is_escape) at += 2;
  }
  return path;
}

std::string host_of(std::span<const std::uint8_t> address) {
  const std::string host = numeric_host(address);
  if (host.empty()) throw ClientGone();
  // An IPv6 socket takes IPv4 too.
  constexpr std::string_view kMapped = "::ffff:";
  const bool is_mapped = host.starts_with(kMapped) && host.find('.') != std::string_view::npos;
  return host.substr(is_mapped ? kMapped.size() : 0);
}

[[noreturn]] void refuse(boost::beast::error_code error) {
  if (error == http::error::header_limit) {
    throw HttpError(431, fmt::format("a request's headers may have {} bytes", kMaxHeaderBytes));
  }
  if (error == http::error::body_limit) {
    throw HttpError(413, fmt::format("a request's body may have {} bytes", kMaxBodyBytes));
  }
  throw HttpError(400, "the request is not HTTP/1.1: " + error.message());
}

}  // namespace

BodyMemory::BodyMemory() { limit_heap_growth(); }

std::shared_ptr<void> BodyMemory::take(std::size_t body_bytes,
                                       std::chrono::steady_clock::time_point deadline) {
  constexpr std::size_t kBodiesBytes = 64'000'000;
  // Parsed token ids take this many times their text, as does one long word while it is merged.
  constexpr std::size_t kBodyGrowth = 32;
  // Leaves room for ordinary requests beside one of the largest, which is never tokenised whole
  // unless it nearly fits the context.
  constexpr std::size_t kMaxReserved = 48'000'000;
  const std::size_t bytes = std::min(kBodyGrowth * body_bytes, kMaxReserved);
  std::unique_lock lock(mutex_);
  if (!freed_.wait_until(lock, deadline, [&] { return taken_ + bytes <= kBodiesBytes; })) return {};
  taken_ += bytes;
  lock.unlock();
  return {this, [this, bytes](void* /*memory*/) {
            if (bytes == kMaxReserved) trim_heap();
            const std::scoped_lock own(mutex_);
            taken_ -= bytes;
            freed_.notify_all();
          }};
}

struct Connection::Parser : http::request_parser<http::string_body> {};

Connection::Connection(Socket socket, const StopFlag& stop, Seconds timeout, BodyMemory& memory)
    : socket_(std::move(socket)), stop_(stop), timeout_(timeout), memory_(memory) {}

// Closing with bytes unread would reset the connection, and the client could miss why it was
// refused.
Connection::~Connection() {
  if (!parser_ || parser_->is_done()) return;
  socket_.end_sending();
  for (const Deadline end = Clock::now() + kLingerTime; Clock::now() < end; received_.clear()) {
    if (socket_.receive(received_, end) != Socket::Received::Bytes) return;
  }
}

Connection::Deadline Connection::deadline() const {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout_);
}

bool Connection::await_request() {
  if (!stays_open_) return false;
  const Deadline end = parser_ ? Clock::now() + kIdleTime : deadline();
  parser_.reset();
  return !received_.empty() || socket_.await_bytes(end, stop_);
}

std::optional<RequestHead> Connection::read_head() {
  if (parser_) std::string().swap(parser_->get().body());
  release_body();
  if (!await_request()) return std::nullopt;
  request_deadline_ = deadline();
  parser_ = std::make_unique<Parser>();
  parser_->header_limit(kMaxHeaderBytes);
  parser_->body_limit(kMaxBodyBytes);
  parse_until([](const Parser& parser) { return parser.is_header_done(); });
  const auto& request = parser_->get();
  RequestHead head{request.method_string(), path_of(request.target())};
  for (const auto& field : request) head.headers[lower_case(field.name_string())] = field.value();
  return head;
}

std::string Connection::read_body() {
  if (!parser_->is_done() && lower_case(parser_->get()[http::field::expect]) == "100-continue") {
    send("HTTP/1.1 100 Continue\r\n\r\n");
  }
  parser_->eager(true);
  parse_until([](const Parser& parser) {
    return parser.is_done() || parser.get().body().size() > BodyMemory::kFreeBytes;
  });
  if (parser_->get().body().size() > BodyMemory::kFreeBytes) await_body_memory();
  parse_until([](const Parser& parser) { return parser.is_done(); });
  return std::move(parser_->get().body());
}

// The wait is not the client's fault, and so does not count against its time.
void Connection::await_body_memory() {
  const std::size_t bytes = parser_->is_done() ? parser_->get().body().size()
                                               : parser_->content_length().value_or(kMaxBodyBytes);
  const Deadline start = Clock::now();
  reserved_ = memory_.take(bytes, deadline());
  if (!reserved_) throw HttpError(503, "the server is busy with other large requests; try again");
  request_deadline_ += Clock::now() - start;
}

void Connection::parse_until(bool (*is_done)(const Parser&)) {
  while (!is_done(*parser_)) {
    if (received_.empty()) receive();
    boost::beast::error_code error;
    received_.erase(0, parser_->put(boost::asio::buffer(received_), error));
    if (error && error != http::error::need_more) refuse(error);
    if (!error) continue;
    // The parser sets no limit on a chunk's first line.
    if (received_.size() > kMaxHeaderBytes) refuse(http::error::header_limit);
    receive();
  }
}

void Connection::receive() {
  if (Clock::now() < request_deadline_) {
    const Socket::Received result = socket_.receive(received_, request_deadline_);
    if (result == Socket::Received::Bytes) return;
    if (result == Socket::Received::Closed) throw ClientGone();
  }
  throw HttpError(408,
                  fmt::format("the request took more than {:g} s to arrive", timeout_.count()));
}

void Connection::send(std::string_view bytes) {
  if (!socket_.send(bytes, std::chrono::duration_cast<Clock::duration>(timeout_)))
    throw ClientGone();
}

std::string Connection::head_of(int status, std::string_view content_type) {
  stays_open_ = parser_->is_done() && parser_->get().version() >= 11 &&
                parser_->get().keep_alive() && !stop_.is_set();
  return fmt::format(
      "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nCache-Control: no-store\r\n"
      "X-Content-Type-Options: nosniff\r\n"
      "Content-Security-Policy: default-src 'self'; frame-ancestors 'none'\r\n{}{}{}",
      status, std::string_view(http::obsolete_reason(http::int_to_status(status))), content_type,
      status == 401 ? "WWW-Authenticate: Bearer\r\n" : "",
      status == 503 ? "Retry-After: 1\r\n" : "", stays_open_ ? "" : "Connection: close\r\n");
}

void Connection::respond(int status, std::string_view content_type, std::string_view body) {
  const bool has_body = parser_->get().method() != http::verb::head;
  send(fmt::format("{}Content-Length: {}\r\n\r\n{}", head_of(status, content_type), body.size(),
                   has_body ? body : ""));
}

void Connection::send_event(std::string_view data) {
  // HTTP/1.0, which some proxies speak, has no chunks. The connection's end is then the body's.
  const bool in_chunks = parser_->get().version() >= 11;
  if (!std::exchange(sends_events_, true)) {
    send(head_of(200, "text/event-stream") + "X-Accel-Buffering: no\r\n" +
         (in_chunks ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n"));
  }
  const std::string event = fmt::format("data: {}\n\n", data);
  send(in_chunks ? fmt::format("{:x}\r\n{}\r\n", event.size(), event) : event);
}

void Connection::end_events() {
  sends_events_ = false;
  if (parser_->get().version() >= 11) send("0\r\n\r\n");
}

std::string Connection::local_host() const { return host_of(socket_.local_address()); }
std::string Connection::remote_host() const { return host_of(socket_.remote_address()); }

void Connection::check_present() const {
  if (socket_.peer_has_closed()) throw ClientGone();
}

void turn_away(const Socket& socket, std::string_view json_body) {
  const std::string response = fmt::format(
      "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
      "Connection: close\r\nContent-Length: {}\r\n\r\n{}",
      json_body.size(), json_body);
  socket.send(response, {});
  std::string unread;
  socket.receive(unread, {});
}

}  // namespace graft::server
