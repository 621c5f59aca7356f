#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft {

struct ChartPoint {
  double step = 0;
  double value = 0;
};

/// An SVG element that plots `points`, which are in order and not empty, from step 0 to
/// `last_step`. Of more than a few hundred it shows the means of neighbours, over a band of their
/// range, so that a spike stays in sight. `title` is markup.
std::string draw_chart(std::string_view title, const std::vector<ChartPoint>& points,
                       double last_step);

}  // namespace graft
