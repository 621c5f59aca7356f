#include "comm/launch.h"

/// What mpi_module.cc calls, in a build where this folder is a module of its own.
extern "C" graft::Launch* graft_start_mpi(double timeout) {
  return graft::start_mpi(timeout).release();
}
