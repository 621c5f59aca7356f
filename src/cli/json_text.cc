#include "cli/json_text.h"

#include <fmt/format.h>

#include <cmath>

#include "base/json.h"

namespace graft::cli {

std::string json_string(std::string_view text) { return dump_json(Json(text)); }

std::string json_number(double value) { return dump_json(Json(value)); }

std::string json_array(std::span<const std::int32_t> values) {
  return fmt::format("[{}]", fmt::join(values, ", "));
}

std::string json_array(std::span<const float> values) {
  std::string text = "[";
  for (const float value : values) {
    if (text.size() > 1) text += ", ";
    text += std::isfinite(value) ? fmt::to_string(value) : "null";
  }
  return text + "]";
}

}  // namespace graft::cli
