#pragma once

#include <nlohmann/json_fwd.hpp>

namespace graft {

/// Objects keep their key order, since chat templates print them as written.
using Json = nlohmann::ordered_json;

}  // namespace graft
