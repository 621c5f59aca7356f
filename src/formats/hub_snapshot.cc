#include "formats/hub_snapshot.h"

#include <algorithm>
#include <utility>

#include "base/units.h"
#include "formats/model_files.h"
#include "platform/error.h"

namespace graft {

std::optional<std::string> newest_commit(const HubRepository& repository, const std::string& name,
                                         bool has_copy, const HubSettings& settings,
                                         Reporter& reporter) {
  // With a copy at hand, a hub that does not answer is not worth waiting for.
  HubSettings asking = settings;
  if (has_copy) {
    asking.attempts = 1;
    asking.http.stall_timeout = std::min(asking.http.stall_timeout, std::chrono::seconds(5));
  }
  try {
    return HubClient(asking, repository, reporter).branch_commit();
  } catch (const Error& error) {
    if (!has_copy) throw;
    const std::string_view message = error.what();
    reporter.warning(fmt::format("using the cached copy of {}, which may be out of date: {}", name,
                                 message.substr(0, message.rfind("; check"))));
    return std::nullopt;
  }
}

SnapshotFetcher::SnapshotFetcher(const HubRepository& repository, std::string commit,
                                 const HubSettings& settings, Reporter& reporter)
    : repository_(repository.name),
      commit_(std::move(commit)),
      cache_(settings.cache, repository),
      client_(settings, repository, reporter),
      reporter_(reporter) {
  std::optional<HubListing> saved = read_listing(cache_.listing(commit_));
  listing_is_saved_ = saved.has_value();
  listing_ = saved ? std::move(*saved) : client_.listing(commit_);
}

const HubFile& SnapshotFetcher::checked(const std::string& name) const {
  if (!stays_inside(name)) fail("the hub lists '{:.200}', which leaves the model's folder", name);
  const auto found = listing_.find(name);
  if (found == listing_.end()) {
    fail_input("{}: the index lists the shard {:.200}, which the hub does not have", repository_,
               name);
  }
  if (!found->second.has_valid_hash()) {
    fail_input("the hub gives no valid hash for {:.200} of {}; if it is gated, set HF_TOKEN", name,
               repository_);
  }
  return found->second;
}

void SnapshotFetcher::check_space(const std::vector<std::string>& names) const {
  const Path snapshot = cache_.snapshot(commit_);
  std::uint64_t needed = 0;
  for (const std::string& name : names) {
    needed += cache_.bytes_to_download(listing_.at(name));
  }
  make_folder(snapshot);
  std::error_code error;
  const std::filesystem::space_info disk = space(snapshot, error);
  // Some network file systems report a capacity of 0.
  if (!error && disk.capacity > 0 && disk.available < needed) {
    fail("{} needs {} more, but the disk of {} has {} free; make room or set HF_HOME", repository_,
         format_bytes(needed), snapshot.string(), format_bytes(disk.available));
  }
}

void SnapshotFetcher::fetch(std::vector<std::string> names, const std::string& task) {
  const Path snapshot = cache_.snapshot(commit_);
  std::erase_if(names,
                [&](const std::string& name) { return holds(snapshot / name, checked(name)); });
  if (names.empty()) return;
  check_space(names);

  std::uint64_t total = 0;
  for (const std::string& name : names) total += listing_.at(name).size;
  const auto report = [&](std::uint64_t bytes) {
    reporter_.progress(task, static_cast<double>(bytes), static_cast<double>(total),
                       fmt::format("{} of {}", format_bytes(bytes), format_bytes(total)));
  };
  std::uint64_t done = 0;
  for (const std::string& name : names) {
    const HubFile& file = listing_.at(name);
    const FileDescriptor lock = cache_.lock(file, reporter_);
    if (!holds(snapshot / name, file) && !holds(cache_.blob(file), file)) {
      PartialBlob blob(cache_.blob(file), file);
      client_.download(commit_, name, file.size, blob, [&] {
        if (done + blob.size() < total) report(done + blob.size());
      });
    }
    if (!holds(snapshot / name, file)) cache_.link(file, snapshot / name);
    done += file.size;
  }
  report(total);
}

void SnapshotFetcher::finish() const {
  try {
    if (!listing_is_saved_) write_listing(cache_.listing(commit_), listing_);
    cache_.set_branch_commit(commit_);
  } catch (const Error& error) {
    reporter_.warning(fmt::format("{}; this copy may not be found offline", error.what()));
  }
}

}  // namespace graft
