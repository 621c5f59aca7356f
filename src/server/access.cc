#include "server/access.h"

#include <strings.h>

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"

namespace graft::server {
namespace {

Digest digest_of(std::string_view text) {
  Sha256 hasher;
  hasher.add(std::as_bytes(std::span(text)));
  return hasher.finish();
}

// By their digests, so that the time taken says nothing of the key.
bool presents(const RequestHead& request, const std::string& key) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string_view given = request.header("authorization");
  return !key.empty() && given.size() > kScheme.size() &&
         ::strncasecmp(given.data(), kScheme.data(), kScheme.size()) == 0 &&
         digest_of(given.substr(kScheme.size())) == digest_of(key);
}

// Any other name may be another site's, pointed at this machine to pass for the same origin.
bool is_own_name(std::string_view host) {
  if (host.starts_with('[')) return true;
  host = host.substr(0, host.find(':'));
  return host == "localhost" || host.find_first_not_of("0123456789.") == std::string_view::npos;
}

// Browsers name the page's origin in every request that can change something. A GET without one
// passes under any host name, since proxies and containers send their own.
void check_origin(const RequestHead& request) {
  if (!request.headers.contains("origin")) return;
  const std::string_view origin = request.header("origin");
  const std::string host(request.header("host"));
  if ((origin == "http://" + host || origin == "https://" + host) && is_own_name(host)) return;
  throw HttpError(403,
                  "without an API key, only the server's own page may call it from a browser, "
                  "and by an IP address or localhost");
}

}  // namespace

Access::Access(std::string api_key, std::string admin_key)
    : api_key_(std::move(api_key)),
      admin_key_(admin_key.empty() ? api_key_ : std::move(admin_key)) {
  for (const std::string* key : {&api_key_, &admin_key_}) {
    if (std::ranges::any_of(*key, [](char letter) { return letter <= ' ' || letter > '~'; })) {
      fail_input("a key must be printable ASCII without spaces, or no client could send it");
    }
  }
}

void Access::check(const RequestHead& request, Right needed) const {
  if (needed == Right::None) return;
  const std::string& key = needed == Right::Administer ? admin_key_ : api_key_;
  if (key.empty()) return check_origin(request);
  if (presents(request, key) || presents(request, admin_key_)) return;
  throw HttpError(
      401,
      fmt::format("this route needs the server's {} key, as `Authorization: Bearer KEY`",
                  key == api_key_ ? "API" : "admin"),
      {}, "invalid_api_key");
}

void check_exposure(const Listener& listener, const std::string& host, bool has_key, bool no_auth,
                    std::string_view key_setting, Reporter& reporter) {
  const bool is_open = !listener.is_loopback() && !has_key;
  if (is_open && !no_auth) {
    fail_input("--host {} lets other machines in; set {}, or add --no-auth", host, key_setting);
  }
  if (no_auth && !is_open) {
    reporter.warning("--no-auth has no effect on a loopback address or beside a key");
  }
}

}  // namespace graft::server
