#pragma once

#include <fmt/format.h>

#include <cstdlib>
#include <span>

#include "base/json.h"
#include "base/strings.h"

namespace graft::cli {

/// One line, with a space after each comma and colon. A number that is not finite is null.
inline std::string json_line(const Json& value) {
  return replace_all(replace_all(dump_json(value, 0), ",\n", ", "), "\n", "") + "\n";
}

/// With only the digits that an f32 has.
inline Json json_floats(std::span<const float> values) {
  Json all = Json::array();
  for (const float value : values)
    all.push_back(std::strtod(fmt::to_string(value).c_str(), nullptr));
  return all;
}

}  // namespace graft::cli
