#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/workers.h"

namespace graft::cpu {

/// What a group of operations may use of the backend that it belongs to.
struct Device {
  Backend& backend;
  Workers& workers;
  Isa isa;
  QuantizedDots dots;
};

std::shared_ptr<ExpertOperations> make_experts(const Device& device);
std::shared_ptr<RecurrentOperations> make_recurrence(const Device& device);
std::shared_ptr<SamplingOperations> make_sampling();
std::shared_ptr<SelectionOperations> make_selection(const Device& device);
std::shared_ptr<StreamOperations> make_streams(const Device& device);

}  // namespace graft::cpu
