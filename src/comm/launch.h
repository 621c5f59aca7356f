#pragma once

#include <memory>
#include <string_view>

#include "comm/communicator.h"

namespace graft {

/// What a rank's transfers have cost so far.
struct TransferTotals {
  Index received_bytes = 0;
  double wait_seconds = 0;
};

/// This process's link to the others that a launcher started. It watches that they stay alive.
/// Its destructor waits for them all, so a rank that has failed alone must `abort`.
class Launch {
 public:
  virtual ~Launch() = default;

  virtual RankGroup world() = 0;
  virtual TransferTotals totals() const = 0;

  /// The job ends when a rank has been silent for this long.
  virtual void set_timeout(double seconds) = 0;

  /// Transfers under way touch their memory no more. Only `abort` may follow.
  virtual void drop_transfers() = 0;

  /// Prints the message, and ends every rank.
  [[noreturn]] virtual void abort(std::string_view message) = 0;
};

/// Throws InputError in a build without MPI.
std::unique_ptr<Launch> start_mpi(double timeout);

}  // namespace graft
