#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "base/hash.h"
#include "graft/reporter.h"
#include "server/http/listener.h"

namespace graft::server {

enum class Right : std::uint8_t { None, Use, Administer };

/// Who may ask what.
class Access {
 public:
  /// Either key may be empty. Without one, a request must be addressed to an IP address, localhost
  /// or one of `allowed_hosts`.
  Access(std::string api_key, std::string admin_key, const std::vector<std::string>& allowed_hosts);

  /// Empty if there is neither.
  const std::string& admin_key() const { return admin_key_; }

  /// Throws HttpError: 401 without the right key, and 403 for another site's name or web page.
  void check(const RequestHead& request, Right needed) const;

 private:
  void check_host(const RequestHead& request) const;

  std::string api_key_;
  std::string admin_key_;
  std::set<std::string> host_names_{"localhost"};
};

/// Stands for the key that a request presents, or for none.
Digest presented_key(const RequestHead& request);

/// Throws InputError, naming `key_setting`, if others could connect unasked and without a key.
void check_exposure(const Listener& listener, const std::string& host, bool has_key, bool no_auth,
                    std::string_view key_setting, Reporter& reporter);

}  // namespace graft::server
