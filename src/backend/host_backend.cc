#include "backend/host_backend.h"

#include "platform/machine.h"

namespace graft {

Index HostBackend::free_memory() const { return available_memory(); }

}  // namespace graft
