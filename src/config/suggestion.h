#pragma once

#include <span>
#include <string>
#include <string_view>

namespace graft::config {

/// " (did you mean NAME?)" for the one of `names` that `typed` most resembles, or nothing.
std::string suggestion(std::string_view typed, std::span<const std::string> names);

}  // namespace graft::config
