#include "formats/http.h"

#include <curl/curl.h>

#include <array>
#include <cctype>
#include <exception>
#include <utility>

#include "base/error.h"

namespace graft {
namespace {

constexpr long kPartialContent = 206;
constexpr long kMaxRedirects = 10;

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

}  // namespace

HttpClient::HttpClient(HttpOptions options)
    : options_(std::move(options)), handle_(curl_easy_init(), curl_easy_cleanup) {
  if (!handle_) fail("cannot start libcurl");
}

HttpResponse HttpClient::get(const std::string& url, std::uint64_t first_byte, const Sink& sink) {
  CURL* handle = handle_.get();
  const auto set = [&](CURLoption option, auto value) {
    ensure(curl_easy_setopt(handle, option, value) == CURLE_OK, "libcurl to take an option");
  };
  Transfer transfer{handle, &sink, first_byte};
  std::array<char, CURL_ERROR_SIZE> cause{};
  const long timeout = options_.stall_timeout.count();
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_USERAGENT, "graft");
  set(CURLOPT_PROTOCOLS_STR, url.starts_with("https:") ? "https" : "http,https");
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, kMaxRedirects);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, timeout);
  set(CURLOPT_LOW_SPEED_TIME, timeout);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_ERRORBUFFER, cause.data());
  set(CURLOPT_WRITEFUNCTION, receive);
  set(CURLOPT_WRITEDATA, &transfer);
  if (first_byte > 0) set(CURLOPT_RANGE, fmt::format("{}-", first_byte).c_str());
  if (!options_.ca_bundle.empty()) set(CURLOPT_CAINFO, options_.ca_bundle.c_str());
  if (!options_.bearer_token.empty()) {
    // libcurl withholds this once a redirect changes the host, the port or the scheme.
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, options_.bearer_token.c_str());
  }

  const CURLcode code = curl_easy_perform(handle);
  curl_off_t retry_after = 0;
  curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &retry_after);
  HttpResponse response{.status = status_of(handle),
                        .retry_after = std::chrono::seconds(retry_after),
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
