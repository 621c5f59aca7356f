#include "server/adapters/registry.h"

#include <algorithm>

#include "base/error.h"
#include "server/http/connection.h"

namespace graft::server {
namespace {

constexpr std::chrono::milliseconds kPatience{50};
constexpr std::size_t kMaxNames = 100'000;

HttpError unknown(const std::string& name, const char* param) {
  return {404, fmt::format("there is no model or adapter '{:.200}'; /v1/models lists them", name),
          param, "model_not_found"};
}

}  // namespace

AdapterRegistry::AdapterRegistry(std::string base_name, AdapterLoader& loader, SlotPool pool,
                                 Index max_loras, AdapterFolder folder)
    : base_name_(std::move(base_name)),
      loader_(loader),
      pool_(std::move(pool)),
      folder_(std::move(folder)),
      table_(pool_.slots(), max_loras),
      thread_([this] { load_until_stopped(); }) {}

AdapterRegistry::~AdapterRegistry() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  work_changed_.notify_one();
  thread_.join();
}

void AdapterRegistry::pin(const std::string& name, const Path& path, AdapterData adapter) {
  const Lock lock(mutex_);
  check_adapter_name(name);
  if (name == base_name_ || named_.contains(name)) fail_input("the name '{}' is given twice", name);
  CheckedAdapter checked = loader_.check(path, std::move(adapter), pool_.layout());
  named_[name] = {path, checked.served->fingerprint(), true};
  const Index slot = table_.claim(name, true).value();
  table_.settle(slot, std::move(checked).land(pool_, slot));
}

std::vector<std::string> AdapterRegistry::names() const {
  const std::vector<std::string> in_folder = folder_.names();
  std::set<std::string> names(in_folder.begin(), in_folder.end());
  const Lock lock(mutex_);
  for (const std::string& name : hidden_) names.erase(name);
  for (const auto& entry : named_) names.insert(entry.first);
  for (const SlotTable::Slot& slot : table_.slots()) {
    if (slot.state == SlotTable::State::Serving) names.insert(slot.name);
  }
  names.erase(base_name_);
  return {names.begin(), names.end()};
}

void AdapterRegistry::check_known(const std::string& name) const {
  const std::optional<Path> in_folder = folder_.find(name);
  const Lock lock(mutex_);
  if (name != base_name_ && !table_.serving(name) && !path_of(name, in_folder))
    throw unknown(name, "model");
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

std::optional<Path> AdapterRegistry::path_of(const std::string& name,
                                             const std::optional<Path>& in_folder) const {
  if (const auto found = named_.find(name); found != named_.end()) return found->second.path;
  return hidden_.contains(name) ? std::nullopt : in_folder;
}

Lease AdapterRegistry::acquire(const std::string& name, StillWanted still_wanted) {
  if (name == base_name_) return loader_.base();
  const std::optional<Path> in_folder = folder_.find(name);
  std::shared_ptr<Job> job;
  Lock lock(mutex_);
  if (const std::optional<Index> slot = table_.serving(name)) return lease_of(*slot);
  if (!path_of(name, in_folder)) throw unknown(name, "model");
  const auto shared = std::ranges::find_if(
      jobs_, [&](const auto& other) { return other->is_miss && other->name == name; });
  job = shared != jobs_.end()
            ? *shared
            : jobs_.emplace_back(std::make_shared<Job>(Job{name, in_folder, true}));
  await(lock, *job, still_wanted);
  return job->lease;
}

void AdapterRegistry::load(const std::string& name, const Path& path, bool in_place,
                           StillWanted still_wanted) {
  check_adapter_name(name);
  if (name == base_name_) fail_input("'{}' is the base model's name; choose another", name);
  const Path resolved = folder_.resolve(path);
  const std::optional<Path> in_folder = folder_.find(name);
  std::error_code differs;
  const bool is_own_folder = in_folder && equivalent(*in_folder, resolved, differs);

  const auto job = std::make_shared<Job>(Job{name, resolved});
  Lock lock(mutex_);
  const bool in_use =
      table_.serving(name) || named_.contains(name) ||
      (path_of(name, in_folder) && !is_own_folder) ||
      std::ranges::any_of(jobs_, [&](const auto& other) { return other->name == name; });
  if (in_use && !in_place) {
    fail_input("the name '{}' is in use; set load_inplace to replace its adapter", name);
  }
  if (!in_use && named_.size() >= kMaxNames) {
    fail_input("{} names are loaded, which is the limit; unload some", kMaxNames);
  }
  jobs_.push_back(job);
  await(lock, *job, still_wanted);
}

void AdapterRegistry::unload(const std::string& name) {
  if (name == base_name_) fail_input("'{}' is the base model, which cannot be unloaded", name);
  const std::optional<Path> in_folder = folder_.find(name);
  const Lock lock(mutex_);
  if (!table_.serving(name) && !path_of(name, in_folder)) throw unknown(name, "lora_name");
  named_.erase(name);
  if (in_folder) hidden_.insert(name);
  table_.retire(name);
  work_changed_.notify_one();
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

// Things may have changed since a request missed.
bool AdapterRegistry::settles_without_loading(Job& job) {
  if (job.waiters == 0) return true;
  if (!job.is_miss) return false;
  if (const std::optional<Index> slot = table_.serving(job.name)) {
    job.lease = lease_of(*slot);
  } else if (!path_of(job.name, job.path)) {
    job.error = std::make_exception_ptr(unknown(job.name, "model"));
  }
  return job.lease || job.error;
}

// Nothing if it must wait for a slot.
std::optional<AdapterRegistry::Work> AdapterRegistry::step_of(const std::shared_ptr<Job>& job) {
  Work work{job, (job->is_miss ? path_of(job->name, job->path) : job->path).value()};
  const auto source = named_.find(job->name);
  const bool is_named = source != named_.end();
  if (is_named && job->is_miss) work.fingerprint = source->second.fingerprint;
  if (!job->checked) return work;
  work.slot = table_.claim(job->name, is_named && source->second.pinned);
  return work.slot ? std::optional(work) : std::nullopt;
}

// New names take turns. A new version of one that serves has the spare slot, and so may pass them.
// Only the first of each kind is read ahead, which bounds the memory of those that wait.
std::optional<AdapterRegistry::Work> AdapterRegistry::next_work() {
  bool needs_room = false;
  bool needs_spare = false;
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const std::shared_ptr<Job>& job = *next;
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
  if (work.slot) table_.settle(*work.slot, std::move(adapter));
  if (!job.error && job.is_miss) {
    job.lease = lease_of(work.slot.value());
    const bool was_unloaded = !path_of(job.name, job.path);
    if (was_unloaded) table_.retire(job.name);
  } else if (!job.error) {
    const SlotTable::Slot& slot = table_.slots()[work.slot.value()];
    named_[job.name] = {work.path, slot.adapter->fingerprint(), slot.pinned};
    hidden_.erase(job.name);
  }
  job.done = true;
  jobs_.remove(work.job);
}

CheckedAdapter AdapterRegistry::read(const Work& work) {
  const Path path = folder_.resolve(work.path);
  CheckedAdapter checked = loader_.check(path, loader_.read(path), pool_.layout());
  if (work.fingerprint && *work.fingerprint != checked.served->fingerprint()) {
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

void AdapterRegistry::load_until_stopped() {
  while (true) {
    std::optional<Work> work;
    std::vector<std::shared_ptr<Job>> finished;
    {
      Lock lock(mutex_);
      work_changed_.wait(lock, [&] {
        if (!stopping_) work = next_work();
        return stopping_ || work || !finished_.empty();
      });
      finished.swap(finished_);
      if (stopping_) return;
    }
    job_done_.notify_all();
    finished.clear();
    if (work) perform(*work);
  }
}

}  // namespace graft::server
