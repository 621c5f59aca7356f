#pragma once

#include "report/run_summary.h"
#include "train/checkpoints/run_record.h"

namespace graft {

/// A run as its report and its model card introduce it.
RunSummary describe_run(const TrainOptions& options, const RunSettings& settings,
                        const RunRecord& record, Facts facts);

}  // namespace graft
