#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "platform/file.h"

namespace graft {

inline constexpr std::size_t kMaxJsonDepth = 128;
inline constexpr std::size_t kMaxJsonFileBytes = std::size_t{256} << 20;

/// Parses in time linear in the text, however many keys an object has. Of two equal keys the later
/// value wins, as in Python. Throws InputError, beginning with `source`, for malformed text or
/// nesting beyond kMaxJsonDepth.
Json parse_json(std::string_view text, std::string_view source);

/// Reads a file that must hold one JSON object.
Json read_json_object(const Path& path);

/// Serialises, with U+FFFD for bytes that are not UTF-8. One line unless `indent` is given.
std::string dump_json(const Json& value, int indent = -1);

}  // namespace graft
