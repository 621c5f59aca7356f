#include "comm/launch.h"
#include "platform/shared_library.h"

namespace graft {

// The module lies beside the program, and brings in the system's MPI.
std::unique_ptr<Launch> start_mpi(double timeout) {
  std::error_code unknown;
  const Path program = std::filesystem::read_symlink("/proc/self/exe", unknown);
  const SharedLibrary module({program.parent_path() / "libgraft_mpi.so"},
                             "several ranks need Open MPI; install openmpi-bin");
  Launch* (*start)(double) = nullptr;
  module.bind(start, "graft_start_mpi");
  return std::unique_ptr<Launch>(start(timeout));
}

}  // namespace graft
