#pragma once

#include <string>
#include <string_view>

#include "report/series.h"

namespace graft {

/// An SVG element that plots `series`, which is not empty, from step 0 to `last_step`. Merged
/// points show as their mean, over a band of their range, so that a spike stays in sight. `title`
/// is markup.
std::string draw_chart(std::string_view title, const Series& series, double last_step);

}  // namespace graft
