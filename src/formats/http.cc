#include "formats/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <exception>
#include <fstream>
#include <utility>

#include "platform/error.h"

namespace graft {
namespace {

constexpr long kPartialContent = 206;
constexpr long kMaxRedirects = 10;
constexpr std::size_t kMaxExplanationBytes = 500;

long status_of(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

std::string_view header_of(CURL* handle, const char* name) {
  curl_header* header = nullptr;
  const bool found = curl_easy_header(handle, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
  return found ? header->value : "";
}

/// From `<first>; rel="prev", <second>; rel="next"`, the second.
std::string next_link(std::string_view links) {
  const std::size_t relation = links.find("rel=\"next\"");
  if (relation == std::string_view::npos) return {};
  links = links.substr(0, links.rfind('>', relation));
  return std::string(links.substr(links.rfind('<') + 1));
}

std::string printable(std::string_view text) {
  std::string result(text.substr(0, kMaxExplanationBytes));
  std::ranges::replace_if(
      result, [](unsigned char byte) { return byte < ' ' || byte > '~'; }, '?');
  return result;
}

/// The number after `;name=` in one quota of a `RateLimit` header.
std::optional<std::uint32_t> quota_parameter(std::string_view quota, std::string_view name) {
  const std::string key = fmt::format(";{}=", name);
  const std::size_t at = quota.rfind(key);
  if (at == std::string_view::npos) return std::nullopt;
  quota.remove_prefix(at + key.size());
  std::uint32_t value = 0;
  const auto parsed = std::from_chars(quota.data(), quota.data() + quota.size(), value);
  return parsed.ec == std::errc() ? std::optional(value) : std::nullopt;
}

bool is_transient(CURLcode code, long status) {
  switch (code) {
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_TOO_MANY_REDIRECTS:
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return false;
    case CURLE_OK:
    case CURLE_HTTP_RETURNED_ERROR:
      return status == 408 || status == 429 || status >= 500;
    default:
      return true;
  }
}

struct Transfer {
  CURL* handle;
  const HttpClient::Sink* sink;
  std::uint64_t first_byte;
  std::uint64_t received = 0;
  std::exception_ptr error;
};

std::size_t receive(char* data, std::size_t /*one*/, std::size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  const long status = status_of(transfer.handle);
  if (status / 100 != 2) return size;
  try {
    const std::uint64_t start = status == kPartialContent ? transfer.first_byte : 0;
    (*transfer.sink)(start + transfer.received, std::as_bytes(std::span(data, size)));
    transfer.received += size;
    return size;
  } catch (...) {
    // An exception must not unwind through libcurl. A short count stops the transfer.
    transfer.error = std::current_exception();
    return 0;
  }
}

template <class Value>
void set_option(CURL* handle, CURLoption option, Value value) {
  ensure(curl_easy_setopt(handle, option, value) == CURLE_OK, "libcurl to take an option");
}

struct Exchange {
  const PostOptions& options;
  std::string reply;
};

std::size_t collect(char* data, std::size_t /*one*/, std::size_t size, void* context) {
  Exchange& exchange = *static_cast<Exchange*>(context);
  if (exchange.reply.size() + size > exchange.options.max_reply_bytes) return 0;
  exchange.reply.append(data, size);
  return size;
}

int ask_to_go_on(void* context, curl_off_t /*to_receive*/, curl_off_t /*received*/,
                 curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  const PostOptions& options = static_cast<Exchange*>(context)->options;
  return options.gives_up && options.gives_up() ? 1 : 0;
}

std::string failure_of(CURLcode code, const char* detail, const PostOptions& options) {
  if (code == CURLE_OPERATION_TIMEDOUT) {
    return fmt::format("no answer within {:g} s", options.timeout.count());
  }
  if (code == CURLE_WRITE_ERROR) {
    return fmt::format("its answer is longer than the limit of {} bytes", options.max_reply_bytes);
  }
  if (code == CURLE_COULDNT_CONNECT) return "no connection; check that it runs at that address";
  return *detail != '\0' ? detail : curl_easy_strerror(code);
}

// A libcurl that came in the wheel expects the certificates where the system that built it had
// them.
const char* other_ca_bundle() {
  const char* expected = curl_version_info(CURLVERSION_NOW)->cainfo;
  if (expected == nullptr || std::ifstream(expected)) return nullptr;
  for (const char* bundle :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (std::ifstream(bundle)) return bundle;
  }
  return nullptr;
}

void set_common_options(CURL* handle, const std::string& url, const std::string& bearer_token,
                        const std::string& ca_bundle, char* cause) {
  set_option(handle, CURLOPT_URL, url.c_str());
  set_option(handle, CURLOPT_USERAGENT, "graft");
  set_option(handle, CURLOPT_NOSIGNAL, 1L);
  set_option(handle, CURLOPT_ERRORBUFFER, cause);
  const char* bundle = ca_bundle.empty() ? other_ca_bundle() : ca_bundle.c_str();
  if (bundle != nullptr) set_option(handle, CURLOPT_CAINFO, bundle);
  if (bearer_token.empty()) return;
  // libcurl withholds this once a redirect changes the host, the port or the scheme.
  set_option(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  set_option(handle, CURLOPT_XOAUTH2_BEARER, bearer_token.c_str());
}

}  // namespace

std::chrono::seconds rate_limit_pause(std::string_view header) {
  std::string text(header);
  std::erase_if(text, [](char letter) { return letter == ' ' || letter == '\t'; });
  std::chrono::seconds pause{0};
  for (std::size_t begin = 0; begin < text.size();) {
    const std::size_t end = std::min(text.find(',', begin), text.size());
    const std::string_view quota = std::string_view(text).substr(begin, end - begin);
    const std::optional<std::uint32_t> left = quota_parameter(quota, "t");
    // The time left is rounded down.
    if (left && quota_parameter(quota, "r") == 0U) {
      pause = std::max(pause, std::chrono::seconds(*left) + std::chrono::seconds(1));
    }
    begin = end + 1;
  }
  return pause;
}

HttpClient::HttpClient(HttpOptions options)
    : options_(std::move(options)), handle_(curl_easy_init(), curl_easy_cleanup) {
  if (!handle_) fail("cannot start libcurl");
}

HttpResponse HttpClient::get(const std::string& url, ByteRange range, const Sink& sink) {
  CURL* handle = handle_.get();
  const auto set = [&](CURLoption option, auto value) { set_option(handle, option, value); };
  Transfer transfer{handle, &sink, range.first};
  std::array<char, CURL_ERROR_SIZE> cause{};
  const long timeout = options_.stall_timeout.count();
  set_common_options(handle, url, options_.bearer_token, options_.ca_bundle, cause.data());
  set(CURLOPT_PROTOCOLS_STR, url.starts_with("https:") ? "https" : "http,https");
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, kMaxRedirects);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_CONNECTTIMEOUT, timeout);
  set(CURLOPT_LOW_SPEED_TIME, timeout);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_WRITEFUNCTION, receive);
  set(CURLOPT_WRITEDATA, &transfer);
  if (range.first > 0 || range.last) {
    const std::string last = range.last ? std::to_string(*range.last) : "";
    set(CURLOPT_RANGE, fmt::format("{}-{}", range.first, last).c_str());
  }

  const CURLcode code = curl_easy_perform(handle);
  curl_off_t retry_after = 0;
  curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &retry_after);
  HttpResponse response{.status = status_of(handle),
                        .retry_after = std::max(std::chrono::seconds(retry_after),
                                                rate_limit_pause(header_of(handle, "RateLimit"))),
                        .explanation = printable(header_of(handle, "X-Error-Message")),
                        .next_page = next_link(header_of(handle, "Link"))};
  curl_easy_reset(handle);
  if (transfer.error) std::rethrow_exception(transfer.error);

  if (code != CURLE_OK && code != CURLE_HTTP_RETURNED_ERROR) {
    response.failure = cause[0] != '\0' ? cause.data() : curl_easy_strerror(code);
  } else if (response.status / 100 != 2) {
    response.failure = fmt::format("HTTP {}", response.status);
  }
  response.transient = !response.failure.empty() && is_transient(code, response.status);
  return response;
}

PostReply post_json(const std::string& url, std::string_view body, const PostOptions& options) {
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  if (!handle) fail("cannot start libcurl");
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(curl_slist_append(nullptr, "Content-Type: application/json"), "Expect:"),
      curl_slist_free_all);
  const auto set = [&](CURLoption option, auto value) { set_option(handle.get(), option, value); };
  Exchange exchange{options};
  std::array<char, CURL_ERROR_SIZE> cause{};
  set_common_options(handle.get(), url, options.bearer_token, "", cause.data());
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  set(CURLOPT_PROXY, "");
  set(CURLOPT_TIMEOUT_MS, std::chrono::ceil<std::chrono::milliseconds>(options.timeout).count());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
  set(CURLOPT_POSTFIELDS, body.data());
  set(CURLOPT_WRITEFUNCTION, collect);
  set(CURLOPT_WRITEDATA, &exchange);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, ask_to_go_on);
  set(CURLOPT_XFERINFODATA, &exchange);

  if (const CURLcode code = curl_easy_perform(handle.get()); code != CURLE_OK) {
    return {.body = failure_of(code, cause.data(), options)};
  }
  const char* local_host = nullptr;
  curl_easy_getinfo(handle.get(), CURLINFO_LOCAL_IP, &local_host);
  return {status_of(handle.get()), std::move(exchange.reply),
          local_host != nullptr ? local_host : ""};
}

std::string base_url(const std::string& text) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  std::string whole = text.find("://") == std::string::npos ? "http://" + text : text;
  const bool is_plain = (whole.starts_with("http://") || whole.starts_with("https://")) &&
                        whole.find_first_of(std::string_view("@?#\0", 4)) == std::string::npos;
  if (!is_plain || curl_url_set(url.get(), CURLUPART_URL, whole.c_str(), 0) != CURLUE_OK) {
    fail_input("'{:.200}' is not an address such as HOST:PORT or http://HOST:PORT", text);
  }
  while (whole.ends_with('/')) whole.pop_back();
  return whole;
}

std::string encode_url_path(std::string_view path) {
  std::string encoded;
  for (const char letter : path) {
    const auto byte = static_cast<unsigned char>(letter);
    if (std::isalnum(byte) != 0 || std::string_view("/-_.~").find(letter) != std::string::npos) {
      encoded += letter;
    } else {
      encoded += fmt::format("%{:02X}", byte);
    }
  }
  return encoded;
}

}  // namespace graft
