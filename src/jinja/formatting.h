#pragma once

#include "jinja/builtins.h"

// The usual part of Python's two ways to format. The rest throws InputError.
namespace graft::jinja {

/// `pattern % values`
Value format_percent(Sandbox& sandbox, Value pattern, Value values);

/// `pattern.format(...)`
Value format_braces(const Call& call);

}  // namespace graft::jinja
