#include "server/adapters/registry.h"

#include <algorithm>

#include "platform/error.h"
#include "server/http/connection.h"

namespace graft::server {
namespace {

constexpr std::chrono::milliseconds kPatience{50};
constexpr std::size_t kMaxNames = 100'000;
constexpr Index kMaxPublishedNames = 256;
constexpr Index kMaxPulls = 4;

HttpError unknown(const std::string& name, const char* param) {
  return {404, fmt::format("there is no model or adapter '{:.200}'; /v1/models lists them", name),
          param, "model_not_found"};
}

}  // namespace

AdapterRegistry::AdapterRegistry(std::string base_name, AdapterLoader& loader, SlotPool pool,
                                 Index max_loras, AdapterFolder folder, PeerStores& peers)
    : base_name_(std::move(base_name)),
      loader_(loader),
      pool_(std::move(pool)),
      max_loras_(max_loras),
      folder_(std::move(folder)),
      peers_(peers),
      table_(pool_.slots(), max_loras),
      thread_([this](const std::stop_token& stop) { load_until_stopped(stop); }) {}

void AdapterRegistry::pin(const std::string& name, const Path& path, AdapterData adapter) {
  const Lock lock(mutex_);
  check_adapter_name(name);
  if (name == base_name_ || named_.contains(name)) fail_input("the name '{}' is given twice", name);
  CheckedAdapter checked = loader_.check(path, std::move(adapter), pool_.layout());
  named_[name] = {{path}, checked.served->fingerprint, true};
  const Index slot = table_.claim(name, true).value();
  table_.settle(slot, std::move(checked).land(pool_, slot));
}

std::vector<std::string> AdapterRegistry::names() const {
  const std::vector<std::string> in_folder = folder_.names();
  std::set<std::string> names = peers_.names();
  names.insert(in_folder.begin(), in_folder.end());
  const Lock lock(mutex_);
  for (const std::string& name : hidden_) names.erase(name);
  for (const auto& entry : named_) names.insert(entry.first);
  for (const SlotTable::Slot& slot : table_.slots()) {
    if (slot.state == SlotTable::State::Serving) names.insert(slot.name);
  }
  names.erase(base_name_);
  return {names.begin(), names.end()};
}

bool AdapterRegistry::knows(const std::string& name) const {
  const bool in_folder = folder_.find(name).has_value();
  Lock lock(mutex_);
  if (table_.serving(name) || is_local(name, in_folder)) return true;
  if (hidden_.contains(name)) return false;
  lock.unlock();
  return peers_.has(name);
}

void AdapterRegistry::check_known(const std::string& name) const {
  if (name != base_name_ && !knows(name)) throw unknown(name, "model");
}

void AdapterRegistry::check_has_room() const {
  if (max_loras_ > 0) return;
  fail_input(
      "the server's memory leaves no slots for adapters; start it with a lower @max-lora-rank or "
      "a higher @memory-limit");
}

void AdapterRegistry::check_new_name(const std::string& name) const {
  check_adapter_name(name);
  if (name == base_name_) fail_input("'{}' is the base model's name; choose another", name);
}

std::map<std::string, PeerRevision> AdapterRegistry::from_peers() const {
  std::map<std::string, PeerRevision> revisions;
  const Lock lock(mutex_);
  for (const SlotTable::Slot& slot : table_.slots()) {
    if (slot.state != SlotTable::State::Serving) continue;
    const std::optional<PeerRevision>& from = slot.adapter->provenance.revision;
    if (from) revisions[slot.name] = *from;
  }
  return revisions;
}

AdapterRegistry::Status AdapterRegistry::status() const {
  const Lock lock(mutex_);
  Status status{
      {table_.slots().begin(), table_.slots().end()}, loads_, failed_loads_, table_.evictions()};
  for (const auto& job : jobs_) status.waiting += job->waiters;
  return status;
}

Lease AdapterRegistry::lease_of(Index slot) {
  table_.add_user(slot);
  return {table_.slots()[slot].adapter.get(), [this, slot](const ServedAdapter* /*adapter*/) {
            const Lock lock(mutex_);
            table_.remove_user(slot);
            work_changed_.notify_one();
          }};
}

bool AdapterRegistry::is_local(const std::string& name, bool in_folder) const {
  return named_.contains(name) || (in_folder && !hidden_.contains(name));
}

bool AdapterRegistry::is_pinned(const std::string& name) const {
  const auto source = named_.find(name);
  return source != named_.end() && source->second.pinned;
}

bool AdapterRegistry::still_stands(const Job& miss) const {
  return is_local(miss.name, miss.is_from_peer || !miss.origin.path.empty());
}

bool AdapterRegistry::serves_from_peer(const std::string& name) const {
  const std::optional<Index> slot = table_.serving(name);
  return slot && table_.slots()[*slot].adapter->provenance.revision;
}

void AdapterRegistry::abandon_publications(const std::string& name) {
  for (const std::shared_ptr<Job>& job : jobs_) {
    if (job->name == name && job->purpose == Purpose::Publish) job->is_abandoned = true;
  }
}

Lease AdapterRegistry::acquire(const std::string& name, StillWanted still_wanted) {
  if (name == base_name_) return loader_.base();
  const std::optional<Path> in_folder = folder_.find(name);
  std::shared_ptr<Job> job;
  Lock lock(mutex_);
  if (const std::optional<Index> slot = table_.serving(name)) return lease_of(*slot);
  const bool is_here = is_local(name, in_folder.has_value());
  if (!is_here && (!has_peers() || hidden_.contains(name))) throw unknown(name, "model");
  const auto shared = std::ranges::find_if(jobs_, [&](const auto& other) {
    return other->purpose == Purpose::Miss && other->name == name;
  });
  const bool is_new = shared == jobs_.end();
  job = is_new ? jobs_.emplace_back(
                     std::make_shared<Job>(Job{name, Purpose::Miss, {in_folder.value_or("")}}))
               : *shared;
  is_new && !is_here ? pull_and_await(lock, job, still_wanted) : await(lock, *job, still_wanted);
  return job->lease;
}

void AdapterRegistry::load(const std::string& name, const std::optional<Path>& path, bool in_place,
                           StillWanted still_wanted) {
  check_new_name(name);
  const std::optional<Path> in_folder = folder_.find(name);
  const std::optional<Path>& wanted = path ? path : in_folder;
  const Path resolved = wanted ? folder_.resolve(*wanted) : Path();
  std::error_code differs;
  const bool is_own_folder = in_folder && equivalent(*in_folder, resolved, differs);

  const auto job = std::make_shared<Job>(Job{name, Purpose::Load, {resolved}});
  Lock lock(mutex_);
  const bool in_use =
      table_.serving(name) || is_local(name, in_folder && !is_own_folder) ||
      std::ranges::any_of(jobs_, [&](const auto& other) { return other->name == name; });
  if (in_use && !in_place) {
    fail_input("the name '{}' is in use; set load_inplace to replace its adapter", name);
  }
  if (!in_use && named_.size() >= kMaxNames) {
    fail_input("{} names are loaded, which is the limit; unload some", kMaxNames);
  }
  jobs_.push_back(job);
  wanted ? await(lock, *job, still_wanted) : pull_and_await(lock, job, still_wanted);
}

void AdapterRegistry::unload(const std::string& name) {
  if (name == base_name_) fail_input("'{}' is the base model, which cannot be unloaded", name);
  if (!knows(name)) throw unknown(name, "lora_name");
  const bool would_come_back = folder_.find(name) || has_peers();
  const Lock lock(mutex_);
  named_.erase(name);
  if (on_publication_) on_publication_(name, nullptr);
  if (would_come_back) hidden_.insert(name);
  abandon_publications(name);
  table_.retire(name);
  work_changed_.notify_one();
}

AdapterRegistry::Published AdapterRegistry::publish(const std::string& name, Pulled adapter,
                                                    StillWanted still_wanted) {
  const bool in_folder = folder_.find(name).has_value();
  const std::optional<Index> step = adapter->provenance.step;
  const auto job = std::make_shared<Job>(Job{name, Purpose::Publish, {{}, std::move(adapter)}});
  Lock lock(mutex_);
  const auto is_published = [](const auto& named) { return named.second.origin.pulled != nullptr; };
  if (!named_.contains(name) && std::ranges::count_if(named_, is_published) >= kMaxPublishedNames) {
    fail_input("{} names are published, which is the limit; unload some", kMaxPublishedNames);
  }
  const auto earlier = named_.find(name);
  const bool was_published = earlier != named_.end() && is_published(*earlier);
  const bool is_first = !was_published || earlier->second.origin.pulled->provenance.step >= step;
  const bool displaces = !was_published && is_local(name, in_folder);
  abandon_publications(name);
  jobs_.push_back(job);
  await(lock, *job, still_wanted);
  if (job->version.empty()) fail_input("'{}' was unloaded or published again meanwhile", name);
  return {job->version, is_first, displaces};
}

bool AdapterRegistry::follow(const std::string& name, Pulled adapter, StillWanted still_wanted) {
  const auto job = std::make_shared<Job>(Job{name, Purpose::Follow, {{}, std::move(adapter)}});
  Lock lock(mutex_);
  jobs_.push_back(job);
  await(lock, *job, still_wanted);
  return !job->version.empty();
}

// Whoever has joined the job needs its maker to stay.
void AdapterRegistry::await_turn_to_pull(Lock& lock, const std::shared_ptr<Job>& job,
                                         StillWanted still_wanted) try {
  while (!job_done_.wait_for(lock, kPatience, [this] { return pulls_ < kMaxPulls; })) {
    if (job->waiters == 1) still_wanted();
  }
} catch (...) {
  jobs_.remove(job);
  throw;
}

// Without the lock. False if the adapter must wait in memory, for a slot or for its turn.
bool AdapterRegistry::land_directly(const std::shared_ptr<Job>& job, OfferedAdapter& offered) {
  if (!offered.check_for_landing(loader_, pool_.layout())) return false;
  Lock lock(mutex_);
  if (!std::ranges::all_of(jobs_, &Job::is_pulling)) return false;
  const std::optional<Index> slot = table_.claim(job->name, is_pinned(job->name));
  if (!slot) return false;
  lock.unlock();
  std::shared_ptr<const ServedAdapter> adapter;
  std::exception_ptr error;
  try {
    adapter = offered.land(pool_, *slot);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  work_changed_.notify_one();
  const bool is_overtaken =
      job->purpose == Purpose::Miss && (table_.serving(job->name) || named_.contains(job->name));
  if (error || is_overtaken) {
    table_.settle(*slot, nullptr);
    if (error) std::rethrow_exception(error);
    return true;
  }
  job->is_from_peer = true;
  commit({.job = job, .slot = slot}, std::move(adapter));
  job_done_.notify_all();
  return true;
}

void AdapterRegistry::pull_and_await(Lock& lock, const std::shared_ptr<Job>& job,
                                     StillWanted still_wanted) {
  job->is_pulling = true;
  ++job->waiters;
  await_turn_to_pull(lock, job, still_wanted);
  ++pulls_;
  const std::shared_ptr<void> turn(nullptr, [this](void* /*nothing*/) {
    --pulls_;
    job_done_.notify_all();
  });
  lock.unlock();
  Pulled pulled;
  std::optional<CheckedAdapter> checked;
  bool exists = false;
  std::exception_ptr error;
  try {
    exists = peers_.pull(job->name, [&](OfferedAdapter& offered) {
      if (land_directly(job, offered)) return;
      // Checked here, while another peer can still be asked.
      Pulled copy = offered.pull();
      checked = loader_.check(*copy, pool_.layout());
      pulled = std::move(copy);
    });
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  if (error) ++failed_loads_;
  if (!exists && !error) {
    error = std::make_exception_ptr(
        unknown(job->name, job->purpose == Purpose::Miss ? "model" : "lora_name"));
  }
  if (pulled) job->is_from_peer = true;
  const bool is_overtaken = job->purpose == Purpose::Miss && named_.contains(job->name);
  if (!is_overtaken) job->checked = std::move(checked);
  job->origin.pulled = std::move(pulled);
  job->error = std::move(error);
  job->is_pulling = false;
  --job->waiters;
  await(lock, *job, still_wanted);
}

void AdapterRegistry::await(Lock& lock, Job& job, StillWanted still_wanted) {
  ++job.waiters;
  work_changed_.notify_one();
  try {
    while (!job_done_.wait_for(lock, kPatience, [&] { return job.done; })) still_wanted();
  } catch (...) {
    --job.waiters;
    work_changed_.notify_one();
    throw;
  }
  if (job.error) std::rethrow_exception(job.error);
}

// Things may have changed since the job was made.
bool AdapterRegistry::settles_without_loading(Job& job) {
  if (job.purpose == Purpose::Publish) return job.is_abandoned;
  if (job.waiters == 0) return true;
  if (job.purpose == Purpose::Follow) return !serves_from_peer(job.name);
  if (job.purpose == Purpose::Load) return job.error != nullptr;
  if (const std::optional<Index> slot = table_.serving(job.name)) {
    job.lease = lease_of(*slot);
    job.error = nullptr;
  } else if (!job.error && !still_stands(job)) {
    job.error = std::make_exception_ptr(unknown(job.name, "model"));
  }
  return job.lease || job.error;
}

// Nothing if it must wait for a slot.
std::optional<AdapterRegistry::Work> AdapterRegistry::step_of(const std::shared_ptr<Job>& job) {
  Work work{job, job->origin};
  const auto source = named_.find(job->name);
  if (source != named_.end() && job->purpose == Purpose::Miss) {
    work.origin = source->second.origin;
    work.fingerprint = source->second.fingerprint;
  }
  if (!job->checked) return work;
  work.slot = table_.claim(job->name, is_pinned(job->name));
  return work.slot ? std::optional(work) : std::nullopt;
}

// New names take turns. A new version of one that serves has the spare slot, and so may pass them.
// Only the first of each kind is read ahead, which bounds the memory of those that wait.
std::optional<AdapterRegistry::Work> AdapterRegistry::next_work() {
  bool needs_room = false;
  bool needs_spare = false;
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const std::shared_ptr<Job>& job = *next;
    if (job->is_pulling) {
      ++next;
      continue;
    }
    if (!needs_room) table_.restore(job->name);
    if (settles_without_loading(*job)) {
      job->done = true;
      finished_.push_back(job);
      next = jobs_.erase(next);
      continue;
    }
    ++next;
    const bool replaces = table_.serving(job->name).has_value();
    if (needs_spare || (needs_room && !replaces)) continue;
    if (std::optional<Work> work = step_of(job)) return work;
    (replaces ? needs_spare : needs_room) = true;
  }
  if (!needs_room) table_.restore();
  return std::nullopt;
}

void AdapterRegistry::commit(const Work& work, std::shared_ptr<const ServedAdapter> adapter) {
  Job& job = *work.job;
  ++(adapter ? loads_ : failed_loads_);
  if (job.is_abandoned || (job.purpose == Purpose::Follow && !serves_from_peer(job.name))) {
    adapter = nullptr;
  }
  if (adapter) job.version = adapter->version;
  if (work.slot) table_.settle(*work.slot, std::move(adapter));
  if (!job.version.empty() && job.purpose == Purpose::Miss) {
    job.lease = lease_of(work.slot.value());
    if (!still_stands(job)) table_.retire(job.name);
  } else if (!job.version.empty() && job.purpose != Purpose::Follow) {
    remember(work, table_.slots()[work.slot.value()]);
  }
  job.done = true;
  jobs_.remove(work.job);
}

// A peer's adapter is pulled again if it loses its slot, and so is not kept.
void AdapterRegistry::remember(const Work& work, const SlotTable::Slot& slot) {
  const bool is_a_peers = slot.adapter->provenance.revision.has_value();
  hidden_.erase(slot.name);
  if (on_publication_) on_publication_(slot.name, is_a_peers ? nullptr : work.origin.pulled);
  if (is_a_peers && !slot.pinned) {
    named_.erase(slot.name);
  } else {
    named_[slot.name] = {is_a_peers ? Origin() : work.origin, slot.adapter->fingerprint,
                         slot.pinned};
  }
}

CheckedAdapter AdapterRegistry::read(const Work& work) {
  if (work.origin.pulled) return loader_.check(*work.origin.pulled, pool_.layout());
  const Path path = folder_.resolve(work.origin.path);
  CheckedAdapter checked = loader_.check(path, loader_.read(path), pool_.layout());
  if (work.fingerprint && *work.fingerprint != checked.served->fingerprint) {
    fail_input(
        "the adapter '{}' has lost its slot, and its files have changed since it was loaded; put "
        "them back, or load it again with load_inplace",
        work.job->name);
  }
  return checked;
}

void AdapterRegistry::perform(const Work& work) {
  Job& job = *work.job;
  std::shared_ptr<const ServedAdapter> adapter;
  std::exception_ptr error;
  try {
    if (!work.slot) {
      job.checked = read(work);
      return;
    }
    adapter = std::move(job.checked.value()).land(pool_, *work.slot);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  const Lock lock(mutex_);
  job.error = std::move(error);
  commit(work, std::move(adapter));
  job_done_.notify_all();
}

void AdapterRegistry::load_until_stopped(const std::stop_token& stop) {
  while (true) {
    std::optional<Work> work;
    std::vector<std::shared_ptr<Job>> finished;
    {
      Lock lock(mutex_);
      work_changed_.wait(lock, stop, [&] {
        if (!stop.stop_requested()) work = next_work();
        return work || !finished_.empty();
      });
      finished.swap(finished_);
      if (stop.stop_requested()) return;
    }
    job_done_.notify_all();
    finished.clear();
    if (work) perform(*work);
  }
}

}  // namespace graft::server
