#pragma once

#include <ctime>
#include <string>

#include "base/json_fwd.h"
#include "jinja/limits.h"
#include "jinja/syntax.h"

namespace graft::jinja {

/// Renders with the members of the object `variables`; `now` is what `strftime_now` prints. Shares
/// nothing with other calls. Throws InputError, which gives the line.
std::string render(const Program& program, const Json& variables, const std::tm& now,
                   const Limits& limits = {});

}  // namespace graft::jinja
