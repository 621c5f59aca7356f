#pragma once

#include <cstdint>
#include <string>

#include "server/http/connection.h"

namespace graft::server {

enum class Right : std::uint8_t { None, Use, Administer };

/// Who may ask what.
class Access {
 public:
  /// Either may be empty.
  Access(std::string api_key, std::string admin_key);

  /// Throws HttpError: 401 without the right key, and 403 for another site's web page.
  void check(const RequestHead& request, Right needed) const;

 private:
  std::string api_key_;
  std::string admin_key_;
};

}  // namespace graft::server
