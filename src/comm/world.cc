#include "comm/world.h"

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <new>

#include "base/hash.h"
#include "platform/error.h"
#include "platform/process.h"

namespace graft {
namespace {

// The ranks that a launcher says it started, or 0. srun's single task needs no MPI.
int launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* count = std::getenv(name)) return std::atoi(count);
  }
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  return tasks != nullptr && std::atoi(tasks) > 1 ? std::atoi(tasks) : 0;
}

Neighbours find_neighbours(const RankGroup& group) {
  struct Seat {
    std::uint64_t machine;
    CoreSet cores;
    int rank;
  };
  const Seat own{hash_text(host_name()), allowed_cores(), group.rank};
  CoreSet bound;
  Neighbours result{0, 0};
  for (const Seat& seat : gather_values(group, own)) {
    if (seat.machine != own.machine) continue;
    bound |= seat.cores;
    ++result.ranks;
    result.place += seat.rank < group.rank ? 1 : 0;
    result.ranks_on_cores += (seat.cores & own.cores).any() ? 1 : 0;
  }
  return {result.ranks, std::max(result.ranks_on_cores, 1), static_cast<int>(bound.count()),
          static_cast<int>(allowed_cores(true).count()), result.place};
}

constexpr char kInputError = 'i';
constexpr char kOtherError = 'e';

// Empty, or the kind of error and then its message.
std::string outcome_of(FunctionRef<void()> work) {
  try {
    work();
    return "";
  } catch (const InputError& error) {
    return kInputError + std::string(error.what());
  } catch (const std::bad_alloc&) {
    return kOtherError + std::string("out of memory");
  } catch (const std::exception& error) {
    return kOtherError + std::string(error.what());
  }
}

}  // namespace

World::~World() {
  const bool leaves_alone = std::uncaught_exceptions() > 0 && !failed_together_ && !group_.alone();
  if (failed_alone_ || leaves_alone) abort("it failed, and the others cannot go on without it");
}

bool World::has_launcher() { return launched_ranks() > 0; }

void World::join(double timeout) {
  const int expected = launched_ranks();
  if (expected == 0) return;
  launch_ = start_mpi(timeout);
  if (launch_->world().size != expected) {
    fail_input(
        "{} ranks were started, but MPI finds {}; use the mpirun of the MPI that graft was built "
        "with, or `srun --mpi=pmix`",
        expected, launch_->world().size);
  }
  group_ = launch_->world();
  neighbours_ = find_neighbours(group_);
}

void World::set_timeout(double seconds) {
  if (launch_) launch_->set_timeout(seconds);
}

void World::together(FunctionRef<void()> work) {
  if (group_.alone()) return work();
  const std::vector<std::string> outcomes = gather_texts(group_, outcome_of(work));
  const auto failure = std::ranges::find_if_not(outcomes, &std::string::empty);
  failed_together_ = failure != outcomes.end();
  if (!failed_together_) return;
  // The first rank does the work that only one can, and the user need not know.
  const std::string place =
      failure == outcomes.begin() ? "" : fmt::format("rank {}: ", failure - outcomes.begin());
  const std::string message = place + failure->substr(1);
  if (failure->front() == kInputError) throw InputError(message);
  throw Error(message);
}

void World::on_leader(FunctionRef<void()> work) {
  together([&] {
    if (leads()) work();
  });
}

bool World::any(bool holds) const {
  return std::ranges::max(gather_values(group_, static_cast<char>(holds))) != 0;
}

void World::guard(FunctionRef<void()> work) {
  failed_together_ = false;
  try {
    work();
  } catch (...) {
    if (!group_.alone() && !failed_together_) {
      failed_alone_ = true;
      launch_->drop_transfers();
    }
    throw;
  }
}

void World::abort(std::string_view message) {
  if (launch_) launch_->abort(fmt::format("rank {}: {}", group_.rank, message));
  fmt::print(stderr, "error: {}\n", message);
  std::_Exit(1);
}

}  // namespace graft
