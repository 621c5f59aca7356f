#pragma once

#include <string_view>

#include "base/json_fwd.h"
#include "jinja/sandbox.h"
#include "jinja/value.h"

namespace graft::jinja {

/// The member `name` of `variables`, or else the global function, or else undefined. Its strings
/// are borrowed, not copied.
Value find_variable(Sandbox& sandbox, const Json& variables, std::string_view name);

}  // namespace graft::jinja
