#pragma once

// The groups of operations that only some models need. The launcher must outlive each.

#include "backend/cuda/launcher.h"

namespace graft::cuda {

std::unique_ptr<ExpertOperations> make_experts(Launcher& gpu);
std::unique_ptr<RecurrentOperations> make_recurrence(Launcher& gpu);
std::unique_ptr<SamplingOperations> make_sampling(Launcher& gpu);
std::unique_ptr<SelectionOperations> make_selection(Launcher& gpu);
std::unique_ptr<StreamOperations> make_streams(Launcher& gpu);

}  // namespace graft::cuda
