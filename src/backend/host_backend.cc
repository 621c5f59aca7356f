#include "backend/host_backend.h"

#include "base/machine.h"

namespace graft {

Index HostBackend::free_memory() const { return available_memory(); }

}  // namespace graft
