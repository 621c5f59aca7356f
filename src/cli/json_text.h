#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

// Values as JSON text, for results that are one flat line.
namespace graft::cli {

std::string json_string(std::string_view text);

/// Full precision. JSON has no infinity or NaN, so those are null.
std::string json_number(double value);

std::string json_array(std::span<const std::int32_t> values);
std::string json_array(std::span<const float> values);

}  // namespace graft::cli
