#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "base/function_ref.h"
#include "server/adapters/adapter_folder.h"
#include "server/adapters/peer_stores.h"
#include "server/adapters/served_adapter.h"
#include "server/adapters/slot_table.h"

namespace graft::server {

/// Keeps an adapter's version in its slot for as long as any copy lives.
using Lease = std::shared_ptr<const ServedAdapter>;

/// Which adapter each name stands for: one that was loaded or published under it, or else the
/// folder's, or else a peer's. Any thread may call it. Loads run on a thread of its own, which
/// never waits for a peer: whoever wants a peer's adapter pulls it first.
class AdapterRegistry {
 public:
  /// Called now and then during a wait, which it may end by throwing.
  using StillWanted = FunctionRef<void()>;
  using Pulled = std::shared_ptr<const PulledAdapter>;

  /// Told, in order and under the lock, of a name's newly published version, or with none that the
  /// name has stopped standing for one.
  using PublicationHook = std::function<void(const std::string& name, Pulled)>;

  struct Status {
    std::vector<SlotTable::Slot> slots;
    Index loads = 0;
    Index failed_loads = 0;
    Index evictions = 0;
    Index waiting = 0;
  };

  struct Published {
    std::string version;
    /// Whether no earlier step was published under the name.
    bool is_first = false;
    /// Whether the name was that of an adapter on this machine.
    bool displaces = false;
  };

  /// `loader` and `peers` must outlive it, and it must outlive every lease.
  AdapterRegistry(std::string base_name, AdapterLoader& loader, SlotPool pool, Index max_loras,
                  AdapterFolder folder, PeerStores& peers);

  /// Only before the other calls.
  void pin(const std::string& name, const Path& path, AdapterData adapter);

  /// Only while no other call is under way.
  void on_publication(PublicationHook hook) { on_publication_ = std::move(hook); }

  const std::string& base_name() const { return base_name_; }
  bool has_peers() const { return peers_.size() > 0; }
  /// The adapter that the server was started with as its model, or else the base.
  const std::string& main_name() const { return main_name_; }
  void set_main_name(std::string name) { main_name_ = std::move(name); }
  /// Every adapter that can be served, sorted.
  std::vector<std::string> names() const;
  Status status() const;
  /// The adapters that serve now, and came from a peer.
  std::map<std::string, PeerRevision> from_peers() const;

  /// Both throw InputError: if only pinned adapters have slots, and if no adapter may have the
  /// name.
  void check_has_room() const;
  void check_new_name(const std::string& name) const;

  /// These throw HttpError 404 for an unknown name, and InputError for an adapter that is refused.
  void check_known(const std::string& name) const;
  Lease acquire(const std::string& name, StillWanted still_wanted);
  /// Without a `path`, from where a request would find it.
  void load(const std::string& name, const std::optional<Path>& path, bool in_place,
            StillWanted still_wanted);
  void unload(const std::string& name);

  /// Makes `adapter` the name's, and keeps it in memory. It lands even if the wait is given up.
  Published publish(const std::string& name, Pulled adapter, StillWanted still_wanted);
  /// Replaces a peer's adapter by a newer one. False if the name has come to serve none of a
  /// peer's.
  bool follow(const std::string& name, Pulled adapter, StillWanted still_wanted);

 private:
  /// One of the two, or neither for an adapter that is yet to be pulled.
  struct Origin {
    Path path;
    Pulled pulled;
  };

  struct Source {
    Origin origin;
    /// Of what was loaded, which the path must still hold when it is read again.
    Digest fingerprint{};
    bool pinned = false;
  };

  enum class Purpose : std::uint8_t { Miss, Load, Publish, Follow };

  struct Job {
    std::string name;
    Purpose purpose = Purpose::Miss;
    /// For a miss, what was loaded by name wins over it.
    Origin origin;
    /// Whoever made the job is getting its adapter from a peer.
    bool is_pulling = false;
    bool is_from_peer = false;
    Index waiters = 0;
    bool done = false;
    /// Only with this may it claim a slot, so that a refused adapter costs no other its own.
    std::optional<CheckedAdapter> checked;
    Lease lease;
    /// Of what has landed.
    std::string version;
    std::exception_ptr error;
    /// A later publication or an unload has overtaken it.
    bool is_abandoned = false;
  };

  /// A job's next step: to land in `slot`, or without one to be read and checked.
  struct Work {
    std::shared_ptr<Job> job;
    Origin origin;
    std::optional<Digest> fingerprint;
    std::optional<Index> slot;
  };

  using Lock = std::unique_lock<std::mutex>;

  /// These need the lock held.
  Lease lease_of(Index slot);
  bool is_local(const std::string& name, bool in_folder) const;
  bool is_pinned(const std::string& name) const;
  bool still_stands(const Job& miss) const;
  bool serves_from_peer(const std::string& name) const;
  void abandon_publications(const std::string& name);
  bool settles_without_loading(Job& job);
  std::optional<Work> step_of(const std::shared_ptr<Job>& job);
  std::optional<Work> next_work();
  void commit(const Work& work, std::shared_ptr<const ServedAdapter> adapter);
  void remember(const Work& work, const SlotTable::Slot& slot);

  bool knows(const std::string& name) const;
  void await(Lock& lock, Job& job, StillWanted still_wanted);
  void await_turn_to_pull(Lock& lock, const std::shared_ptr<Job>& job, StillWanted still_wanted);
  bool land_directly(const std::shared_ptr<Job>& job, OfferedAdapter& offered);
  void pull_and_await(Lock& lock, const std::shared_ptr<Job>& job, StillWanted still_wanted);
  CheckedAdapter read(const Work& work);
  void perform(const Work& work);
  void load_until_stopped(const std::stop_token& stop);

  const std::string base_name_;
  std::string main_name_ = base_name_;
  AdapterLoader& loader_;
  SlotPool pool_;
  const Index max_loras_;
  const AdapterFolder folder_;
  PeerStores& peers_;
  PublicationHook on_publication_;

  mutable std::mutex mutex_;
  std::condition_variable_any work_changed_;
  std::condition_variable job_done_;
  SlotTable table_;
  std::map<std::string, Source> named_;
  /// The folder's and the peers' names that were unloaded.
  std::set<std::string> hidden_;
  /// In the order of arrival, with the one that is loading.
  std::list<std::shared_ptr<Job>> jobs_;
  /// Finished jobs, to be let go of without the lock, which ending a lease takes.
  std::vector<std::shared_ptr<Job>> finished_;
  /// The adapters that are being pulled, or wait in memory for a slot.
  Index pulls_ = 0;
  Index loads_ = 0;
  Index failed_loads_ = 0;
  std::jthread thread_;
};

}  // namespace graft::server
