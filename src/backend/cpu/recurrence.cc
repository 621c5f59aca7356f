#include "backend/cpu/recurrence.h"

namespace graft::cpu {

RecurrenceRunner::RecurrenceRunner(const Device& device)
    : workers_(device.workers), delta_(delta_kernels(device.isa)) {}

std::shared_ptr<RecurrentOperations> make_recurrence(const Device& device) {
  return std::make_shared<RecurrenceRunner>(device);
}

}  // namespace graft::cpu
