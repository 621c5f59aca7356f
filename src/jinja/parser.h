#pragma once

#include <memory>
#include <string_view>

#include "jinja/syntax.h"

namespace graft::jinja {

/// Parses a template and resolves its names. Throws InputError, which gives the line.
std::unique_ptr<const Program> parse(std::string_view source);

}  // namespace graft::jinja
