#pragma once

#include "report/run_summary.h"

namespace graft {

/// report.html, which has no script and loads nothing.
std::string report_page(const RunSummary& run, const RunHistory& history,
                        const SampleAnswers& samples, bool result_is_current);

}  // namespace graft
