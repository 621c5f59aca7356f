#include "chat/stop_strings.h"

#include <algorithm>
#include <utility>

namespace graft {

std::string StopStrings::push(std::string_view text) {
  if (stopped_) return "";
  held_ += text;
  // By their ends, so that the result does not follow the way that the text is cut.
  std::pair first{std::string::npos, std::string::npos};
  for (const std::string& stop : stops_) {
    const std::size_t begin = held_.find(stop);
    if (begin != std::string::npos) first = std::min(first, {begin + stop.size(), begin});
  }
  stopped_ = first.second != std::string::npos;
  if (stopped_) return finish().substr(0, first.second);

  std::size_t safe = 0;
  const auto may_grow = [&](std::string_view stop) {
    return stop.starts_with(std::string_view(held_).substr(safe));
  };
  while (safe < held_.size() && std::ranges::none_of(stops_, may_grow)) ++safe;
  return std::exchange(held_, held_.substr(safe)).substr(0, safe);
}

std::string StopStrings::finish() { return std::exchange(held_, {}); }

}  // namespace graft
