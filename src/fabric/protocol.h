#pragma once

#include <functional>
#include <string>

#include "base/json.h"
#include "fabric/transport.h"
#include "tensor/matrix.h"

// The control protocol, which docs/fabric.md describes: JSON over HTTP.
namespace graft::fabric {

inline constexpr Index kProtocol = 2;
inline constexpr std::size_t kMaxReplyBytes = std::size_t{64} << 20;
/// The longest that a reader may ask a full store to wait for room.
inline constexpr std::chrono::milliseconds kMaxRoomWait{30'000};

/// A store's routes.
inline constexpr std::string_view kListRoute = "/fabric/list";
inline constexpr std::string_view kOpenRoute = "/fabric/open";
inline constexpr std::string_view kCloseRoute = "/fabric/close";
/// A server's.
inline constexpr std::string_view kHelloRoute = "/fabric/hello";
inline constexpr std::string_view kPublishRoute = "/fabric/publish";

/// How long an offer of that size stands, and so how long its pull may take.
Seconds offer_time(Index bytes);

/// Where an image can be read, for a while.
struct Offer {
  std::uint64_t id = 0;
  std::string provider;
  Address address;
  /// Tells an endpoint from an earlier one that had its address.
  std::uint64_t endpoint = 0;
  RemoteMemory memory;

  /// Throws TransferError.
  static Offer parse(const Json& json);
  Json to_json() const;
};

std::uint64_t random_word();
std::string word_text(std::uint64_t word);

/// The text of a message with these fields, this release's version and, if given, a manifest that
/// is text already.
std::string write_message(Json fields, std::string_view manifest = {});

/// Throws TransferError unless `message` is of this release's version.
void check_protocol(const Json& message);

/// The other side said no, and would say it again.
class Refusal : public TransferError {
 public:
  Refusal(long http_status, std::string error_code, const std::string& message)
      : TransferError(message), status(http_status), code(std::move(error_code)) {}

  long status;
  std::string code;
};

/// Another process's control port.
struct Remote {
  std::string url;
  std::string key;

  struct Reply {
    Json body;
    /// This side's IP address on the way there.
    std::string local_host;
  };

  /// Throws TransferError. `gives_up` is asked at least once a second.
  Reply call(std::string_view route, std::string_view message, Seconds timeout,
             std::function<bool()> gives_up = {}) const;
};

}  // namespace graft::fabric
