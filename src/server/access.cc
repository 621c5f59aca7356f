#include "server/access.h"

#include <algorithm>

#include "base/strings.h"
#include "platform/error.h"

namespace graft::server {
namespace {

Digest digest_of(std::string_view text) {
  Sha256 hasher;
  hasher.add(std::as_bytes(std::span(text)));
  return hasher.finish();
}

// By their digests, so that the time taken says nothing of the key.
bool presents(const RequestHead& request, const std::string& key) {
  return !key.empty() && presented_key(request) == digest_of(key);
}

std::string canonical_name(std::string_view name) {
  return lower_case(name.substr(0, name.size() - (name.ends_with('.') ? 1 : 0)));
}

// A browser reads digits and dots as an address, and never asks DNS for them.
bool is_address(std::string_view host) {
  return host.starts_with('[') ||
         host.substr(0, host.find(':')).find_first_not_of("0123456789.") == std::string_view::npos;
}

// Browsers name the page's origin in every request that can change something.
void check_origin(const RequestHead& request) {
  if (!request.headers.contains("origin")) return;
  const std::string_view origin = request.header("origin");
  const std::string host(request.header("host"));
  if (origin == "http://" + host || origin == "https://" + host) return;
  throw HttpError(403, "without an API key, only the server's own page may call it from a browser");
}

}  // namespace

Digest presented_key(const RequestHead& request) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view given = request.header("authorization");
  const bool is_bearer = lower_case(given.substr(0, kScheme.size())) == kScheme;
  return digest_of(is_bearer ? given.substr(kScheme.size()) : "");
}

Access::Access(std::string api_key, std::string admin_key,
               const std::vector<std::string>& allowed_hosts)
    : api_key_(std::move(api_key)),
      admin_key_(admin_key.empty() ? api_key_ : std::move(admin_key)) {
  for (const std::string* key : {&api_key_, &admin_key_}) {
    if (std::ranges::any_of(*key, [](char letter) { return letter <= ' ' || letter > '~'; })) {
      fail_input("a key must be printable ASCII without spaces, or no client could send it");
    }
  }
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789.-_";
  for (const std::string& given : allowed_hosts) {
    std::string name = canonical_name(given);
    if (name.empty() || name.find_first_not_of(kLetters) != std::string::npos) {
      fail_input("@allowed-host takes a name without a scheme, a port or a pattern, not '{:.200}'",
                 given);
    }
    host_names_.insert(std::move(name));
  }
}

// Any other name may be a web site's, pointed at this machine to pass for the same origin.
void Access::check_host(const RequestHead& request) const {
  const std::string_view host = request.header("host");
  const std::string name = canonical_name(host.substr(0, host.find(':')));
  if (is_address(host) || host_names_.contains(name)) return;
  throw HttpError(403,
                  format_message("without a key, it answers only to IP addresses and "
                                 "localhost; set a key, or start it with @allowed-host={:.200}",
                                 name));
}

void Access::check(const RequestHead& request, Right needed) const {
  const std::string& key = needed == Right::Administer ? admin_key_ : api_key_;
  if (key.empty() && !presents(request, admin_key_)) check_host(request);
  if (needed == Right::None) return;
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
    fail_input("@host={} lets other machines in; set {}, or add @no-auth", host, key_setting);
  }
  if (no_auth && !is_open) {
    reporter.warning(spell_options("@no-auth has no effect on a loopback address or beside a key"));
  }
}

}  // namespace graft::server
