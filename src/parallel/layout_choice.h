#pragma once

#include "families/model_spec.h"
#include "graft/parallel.h"
#include "graft/reporter.h"
#include "parallel/mesh.h"

namespace graft {

inline constexpr int kMaxRanks = 1 << 20;
inline constexpr int kMaxExpertRanks = 1024;

/// The layout that the options ask for. Throws InputError, with the values that would do, for one
/// that the ranks or the model cannot take.
RankLayout choose_layout(const ParallelOptions& options, const ModelSpec& spec, int ranks,
                         int ranks_per_machine);

/// Warns of the options that have no effect in it.
void warn_of_layout(const ParallelOptions& options, const RankLayout& layout, Reporter& reporter);

}  // namespace graft
