#pragma once

#include "report/run_summary.h"

namespace graft {

/// report.html, which has no script and loads nothing.
std::string report_page(const RunSummary& run, std::span<const StepMetrics> history,
                        const SampleAnswers& samples);

}  // namespace graft
