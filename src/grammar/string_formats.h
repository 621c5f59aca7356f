#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace graft::grammar {

/// A pattern for the usual spellings of JSON Schema's format `name`, all of them valid. The pattern
/// is empty for a format that asks nothing of a string, and absent for an unknown one.
std::optional<std::string> format_pattern(std::string_view name);

}  // namespace graft::grammar
