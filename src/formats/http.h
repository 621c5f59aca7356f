#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace graft {

struct HttpOptions {
  /// Sent to the host of the URL that is asked for, never to another that it redirects to.
  std::string bearer_token;
  /// Empty for the system's certificates.
  std::string ca_bundle;
  /// How long a connection may take to open, or stay silent.
  std::chrono::seconds stall_timeout{30};
};

struct HttpResponse {
  /// 0 if no answer came.
  long status = 0;
  /// Why the body did not arrive whole, in words. Empty on success.
  std::string failure;
  /// Whether asking again may mend the failure.
  bool transient = false;
  /// How long the server asks to be left alone, by `RateLimit` or `Retry-After`.
  std::chrono::seconds retry_after{0};
  /// The `X-Error-Message` header, in printable ASCII.
  std::string explanation;
  /// The `Link` header's next page, if there is one.
  std::string next_page;
};

struct ByteRange {
  std::uint64_t first = 0;
  /// Without it, to the end.
  std::optional<std::uint64_t> last;
};

/// Makes GET requests one at a time, and keeps connections open between them.
class HttpClient {
 public:
  /// Takes consecutive pieces of a successful answer, each with its position in the whole resource.
  /// What it throws leaves through `get`.
  using Sink = std::function<void(std::uint64_t position, std::span<const std::byte> bytes)>;

  explicit HttpClient(HttpOptions options);

  /// A server is free to send the whole resource, whatever the range.
  HttpResponse get(const std::string& url, ByteRange range, const Sink& sink);

  void drop_token() { options_.bearer_token.clear(); }

 private:
  HttpOptions options_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

/// From a `RateLimit` header such as `"api";r=0;t=55`, the time until each quota that is used up
/// has been renewed. 0 if none is.
std::chrono::seconds rate_limit_pause(std::string_view header);

struct PostOptions {
  std::string bearer_token;
  /// For the whole exchange.
  std::chrono::duration<double> timeout{};
  std::size_t max_reply_bytes = 0;
  /// Asked at least once a second. True ends the exchange.
  std::function<bool()> gives_up;
};

struct PostReply {
  /// 0 if no whole answer came, and then `body` says why.
  long status = 0;
  std::string body;
  /// The address by which this machine reached the other.
  std::string local_host;
};

/// Posts JSON straight to the URL's host: through no proxy, and following no redirect.
PostReply post_json(const std::string& url, std::string_view body, const PostOptions& options);

/// "http://HOST:PORT/PATH" with no slash at its end. The scheme is http where it is left out.
/// Throws InputError unless `text` is such a URL, without a user, a query or a fragment.
std::string base_url(const std::string& text);

/// Percent-encodes a relative path, leaving its slashes.
std::string encode_url_path(std::string_view path);

}  // namespace graft
