#include "server/state/kept_publications.h"

#include <algorithm>

#include "base/paths.h"
#include "base/units.h"
#include "platform/error.h"
#include "weights/identity.h"

namespace graft::server {
namespace {

constexpr const char* kIdentityFile = "base";
constexpr const char* kKeptEnding = ".adapter";
constexpr std::size_t kMaxIdentityBytes = std::size_t{64} << 20;
// What is left for everything else on the disk.
constexpr Index kSpareDiskBytes = 256'000'000;

// An adapter's name may be too long for a file's, or hold a slash.
std::string file_name_for(std::string_view text) {
  Sha256 hasher;
  hasher.add_text(text);
  return to_hex(hasher.finish()).substr(0, 32);
}

void check_disk(const Path& folder, Index bytes) {
  std::error_code unknown;
  const std::uintmax_t free = space(folder, unknown).available;
  if (unknown || free >= static_cast<std::uintmax_t>(bytes + kSpareDiskBytes)) return;
  fail("only {} is free for {}", format_bytes(static_cast<Index>(free)), folder.string());
}

}  // namespace

KeptPublications::KeptPublications(StateFolder folder, const ModelWeights& model,
                                   Reporter& reporter)
    : state_(std::move(folder)), model_(model), reporter_(reporter) {
  if (!state_.path().empty()) find_files();
  thread_ = std::jthread([this](const std::stop_token& stop) { write_until_stopped(stop); });
}

// A quantised copy of the model finds the same folder.
void KeptPublications::find_files() {
  const std::vector<Path> folders = entries_of(state_.path());
  const auto own = std::ranges::find_if(folders, [this](const Path& folder) {
    const Path file = folder / kIdentityFile;
    try {
      return is_file(file) && !identity_mismatch(read_file(file, kMaxIdentityBytes), model_);
    } catch (const InputError& error) {
      fail_input("{}: {}. To start without what was published, remove its folder", file.string(),
                 error.what());
    }
  });
  if (own == folders.end()) return;
  folder_ = *own;
  for (const Path& file : entries_of(folder_)) {
    std::error_code ignored;
    if (file.extension() == kKeptEnding) files_.push_back(file);
    if (file.extension() == AtomicFile::kSuffix) remove(file, ignored);
  }
  std::ranges::sort(files_, {}, [](const Path& file) { return last_write_time(file); });
}

void KeptPublications::keep(Publication publication) {
  const std::scoped_lock lock(mutex_);
  const auto waiting = std::ranges::find(pending_.begin() + (pending_.empty() ? 0 : 1),
                                         pending_.end(), publication.name, &Publication::name);
  (waiting != pending_.end() ? *waiting : pending_.emplace_back()) = std::move(publication);
  changed_.notify_all();
}

std::string KeptPublications::await(const std::string& name) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return std::ranges::count(pending_, name, &Publication::name) == 0; });
  const auto failure = failures_.find(name);
  return failure != failures_.end() ? failure->second : "";
}

void KeptPublications::make_models_folder() {
  const std::string identity = model_identity(model_);
  const Path folder = state_.make() / file_name_for(identity);
  make_folder(folder);
  write_file_atomically(folder / kIdentityFile, identity);
  folder_ = folder;
  reporter_.notice(fmt::format("published adapters are kept in {}", folder_.string()));
}

void KeptPublications::apply(const Publication& change) {
  if (folder_.empty() && !change.adapter) return;
  if (folder_.empty()) make_models_folder();
  const Path file = folder_ / (file_name_for(change.name) + kKeptEnding);
  if (change.adapter) {
    check_disk(folder_, change.adapter->image.manifest.bytes);
    return change.write(file);
  }
  std::error_code error;
  remove(file, error);
  if (error) fail("cannot remove {}: {}", file.string(), error.message());
}

void KeptPublications::write_until_stopped(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !pending_.empty(); })) {
    const Publication change = pending_.front();
    lock.unlock();
    std::string failure;
    try {
      apply(change);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    lock.lock();
    if (failure.empty()) {
      failures_.erase(change.name);
    } else if (failures_.insert_or_assign(change.name, failure).second) {
      reporter_.warning(
          fmt::format("a restart will not find '{}' as it is now: {}", change.name, failure));
    }
    pending_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace graft::server
