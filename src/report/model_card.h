#pragma once

#include "report/run_summary.h"

namespace graft {

/// README.md as the Hugging Face hub reads it. It quotes no row of the data.
std::string model_card(const RunSummary& run, const RunHistory& history);

}  // namespace graft
