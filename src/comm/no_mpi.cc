#include "comm/launch.h"
#include "platform/error.h"

namespace graft {

std::unique_ptr<Launch> start_mpi(double /*timeout*/) {
  fail_input(
      "this build of graft has no MPI; install libopenmpi-dev and openmpi-bin, and build again");
}

}  // namespace graft
