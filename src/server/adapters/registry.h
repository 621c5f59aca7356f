#pragma once

#include <condition_variable>
#include <exception>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "base/function_ref.h"
#include "server/adapters/adapter_folder.h"
#include "server/adapters/served_adapter.h"
#include "server/adapters/slot_table.h"

namespace graft::server {

/// Keeps an adapter's version in its slot for as long as any copy lives.
using Lease = std::shared_ptr<const ServedAdapter>;

/// Which adapter each name stands for. Any thread may call it; loads run on a thread of its own.
class AdapterRegistry {
 public:
  /// Called now and then during a wait, which it may end by throwing.
  using StillWanted = FunctionRef<void()>;

  struct Status {
    std::vector<SlotTable::Slot> slots;
    Index loads = 0;
    Index failed_loads = 0;
    Index evictions = 0;
    Index waiting = 0;
  };

  /// `loader` must outlive it, and it must outlive every lease.
  AdapterRegistry(std::string base_name, AdapterLoader& loader, SlotPool pool, Index max_loras,
                  AdapterFolder folder);
  AdapterRegistry(const AdapterRegistry&) = delete;
  AdapterRegistry& operator=(const AdapterRegistry&) = delete;
  ~AdapterRegistry();

  /// Only before the other calls.
  void pin(const std::string& name, const Path& path, AdapterData adapter);

  const std::string& base_name() const { return base_name_; }
  /// Every adapter that can be served, sorted.
  std::vector<std::string> names() const;
  Status status() const;

  /// These throw HttpError 404 for an unknown name, and InputError for an adapter that is refused.
  void check_known(const std::string& name) const;
  Lease acquire(const std::string& name, StillWanted still_wanted);
  void load(const std::string& name, const Path& path, bool in_place, StillWanted still_wanted);
  void unload(const std::string& name);

 private:
  struct Source {
    Path path;
    /// Of what was loaded, which the path must still hold when it is read again.
    Digest fingerprint{};
    bool pinned = false;
  };

  struct Job {
    std::string name;
    /// The folder's own for a miss, and then a path that was loaded by name wins.
    std::optional<Path> path;
    bool is_miss = false;
    Index waiters = 0;
    bool done = false;
    /// Only with this may it claim a slot, so that a refused adapter costs no other its own.
    std::optional<CheckedAdapter> checked;
    Lease lease;
    std::exception_ptr error;
  };

  /// A job's next step: to land in `slot`, or without one to be read and checked.
  struct Work {
    std::shared_ptr<Job> job;
    Path path;
    std::optional<Digest> fingerprint;
    std::optional<Index> slot;
  };

  using Lock = std::unique_lock<std::mutex>;

  /// These need the lock held.
  Lease lease_of(Index slot);
  std::optional<Path> path_of(const std::string& name, const std::optional<Path>& in_folder) const;
  bool settles_without_loading(Job& job);
  std::optional<Work> step_of(const std::shared_ptr<Job>& job);
  std::optional<Work> next_work();
  void commit(const Work& work, std::shared_ptr<const ServedAdapter> adapter);

  void await(Lock& lock, Job& job, StillWanted still_wanted);
  CheckedAdapter read(const Work& work);
  void perform(const Work& work);
  void load_until_stopped();

  const std::string base_name_;
  AdapterLoader& loader_;
  SlotPool pool_;
  const AdapterFolder folder_;

  mutable std::mutex mutex_;
  std::condition_variable work_changed_;
  std::condition_variable job_done_;
  SlotTable table_;
  std::map<std::string, Source> named_;
  /// The folder's names that were unloaded.
  std::set<std::string> hidden_;
  /// In the order of arrival, with the one that is loading.
  std::list<std::shared_ptr<Job>> jobs_;
  /// Finished jobs, to be let go of without the lock, which ending a lease takes.
  std::vector<std::shared_ptr<Job>> finished_;
  Index loads_ = 0;
  Index failed_loads_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace graft::server
