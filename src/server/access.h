#pragma once

#include <cstdint>
#include <string>

#include "graft/reporter.h"
#include "server/http/listener.h"

namespace graft::server {

enum class Right : std::uint8_t { None, Use, Administer };

/// Who may ask what.
class Access {
 public:
  /// Either may be empty.
  Access(std::string api_key, std::string admin_key);

  /// Empty if there is neither.
  const std::string& admin_key() const { return admin_key_; }

  /// Throws HttpError: 401 without the right key, and 403 for another site's web page.
  void check(const RequestHead& request, Right needed) const;

 private:
  std::string api_key_;
  std::string admin_key_;
};

/// Throws InputError, naming `key_setting`, if others could connect unasked and without a key.
void check_exposure(const Listener& listener, const std::string& host, bool has_key, bool no_auth,
                    std::string_view key_setting, Reporter& reporter);

}  // namespace graft::server
