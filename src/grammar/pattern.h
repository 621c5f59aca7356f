#pragma once

#include <string_view>

#include "grammar/automaton.h"

namespace graft::grammar {

/// The texts in which the regular expression `pattern` finds a match. Where ECMAScript and Python
/// read a class differently, only characters that both take are in it. Throws InputError.
Automaton compile_pattern(std::string_view pattern, Budget& budget);

}  // namespace graft::grammar
