#pragma once

#include "base/json_fwd.h"
#include "grammar/rules.h"

namespace graft::grammar {

/// Adds rules for JSON texts that `schema` accepts, and returns their root. Throws InputError.
const Rule* add_schema_rules(const Json& schema, Rules& rules);

}  // namespace graft::grammar
