#pragma once

#include <algorithm>
#include <cstdint>

namespace graft {

/// Consecutive rows, columns, values or bytes.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;

  std::int64_t end() const { return first + count; }
  bool contains(std::int64_t place) const { return place >= first && place < end(); }
  bool operator==(const Range&) const = default;
};

/// Its count is 0 if they have nothing in common.
inline Range overlap(Range left, Range right) {
  const std::int64_t first = std::max(left.first, right.first);
  return {first, std::max<std::int64_t>(std::min(left.end(), right.end()) - first, 0)};
}

/// One of `parts` ranges that tile [0, total). The first are longer by one where it does not
/// divide.
inline Range even_part(std::int64_t total, std::int64_t parts, std::int64_t part) {
  return {total / parts * part + std::min(part, total % parts),
          total / parts + (part < total % parts ? 1 : 0)};
}

}  // namespace graft
