#include "comm/launch.h"
#include "platform/process.h"
#include "platform/shared_library.h"

namespace graft {

// The module lies beside the program, and brings in the system's MPI.
std::unique_ptr<Launch> start_mpi(double timeout) {
  const SharedLibrary module({own_program().parent_path() / "libgraft_mpi.so"},
                             "several ranks need Open MPI; install openmpi-bin");
  Launch* (*start)(double) = nullptr;
  module.bind(start, "graft_start_mpi");
  return std::unique_ptr<Launch>(start(timeout));
}

}  // namespace graft
