#pragma once

#include "jinja/syntax.h"

namespace graft::jinja {

/// Fills in each scope's slots, each name's place and the program's variables, so that rendering
/// looks up no name. As in Jinja, the whole of a scope is read before the scopes inside it: a name
/// that it only sets later already hides the caller's variable from them.
void resolve_names(Program& program);

}  // namespace graft::jinja
