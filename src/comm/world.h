#pragma once

#include <memory>

#include "base/function_ref.h"
#include "comm/launch.h"

namespace graft {

/// How a rank shares its machine.
struct Neighbours {
  /// The ranks on it, this one included.
  int ranks = 1;
  /// Those that may run on the same cores, this one included.
  int ranks_on_cores = 1;
  /// The cores that the ranks are bound to, and those that their launcher had to give.
  int bound_cores = 0;
  int offered_cores = 0;
  /// This rank's place among them.
  int place = 0;
};

/// All ranks of a job, and how they agree. Unless it says otherwise, a function waits for all.
class World {
 public:
  /// This process alone.
  World() = default;
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  /// Starts MPI, if a launcher started this process.
  void join(double timeout);
  static bool has_launcher();

  /// These involve no other rank.
  const RankGroup& group() const { return group_; }
  bool leads() const { return group_.rank == 0; }
  const Neighbours& neighbours() const { return neighbours_; }
  TransferTotals totals() const { return launch_ ? launch_->totals() : TransferTotals{}; }
  void set_timeout(double seconds);

  /// See Job.
  void together(FunctionRef<void()> work);
  void on_leader(FunctionRef<void()> work);
  bool any(bool holds) const;
  bool failed_together() const { return failed_together_; }
  [[noreturn]] void abort(std::string_view message);

  /// Runs work that involves the other ranks. If this rank alone fails in it, its transfers are
  /// dropped before their memory goes, and the job cannot go on.
  void guard(FunctionRef<void()> work);

 private:
  std::unique_ptr<Launch> launch_;
  RankGroup group_;
  Neighbours neighbours_;
  bool failed_together_ = false;
  bool failed_alone_ = false;
};

}  // namespace graft
