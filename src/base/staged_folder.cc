#include "base/staged_folder.h"

#include <algorithm>
#include <cstdio>
#include <set>

#include "base/paths.h"
#include "platform/error.h"
#include "platform/open_file.h"
#include "platform/process.h"

namespace graft {
namespace {

constexpr std::string_view kStagingPrefix = ".graft-staged.";

// What a hidden folder holds. The draft becomes the new entries once the old have a place to go.
constexpr const char* kDraftEntries = "draft";
constexpr const char* kNewEntries = "new";
constexpr const char* kOldEntries = "old";
constexpr const char* kDroppedEntries = "dropped";
/// A link to the old entries or the new.
constexpr const char* kCurrentLink = "current";
constexpr const char* kSpareLink = "spare";

/// Empty for what is no link.
Path link_text(const Path& path) {
  std::error_code ignored;
  return std::filesystem::read_symlink(path, ignored);
}

/// Leaves `errno` set if it fails.
bool make_link(const Path& text, const Path& link) {
  std::error_code error;
  create_symlink(text, link, error);
  return !error;
}

bool make_hard_link(const Path& file, const Path& link) {
  std::error_code error;
  create_hard_link(file, link, error);
  return !error;
}

void check_written(bool done, const Path& path) {
  if (!done) fail("cannot write {}: {}", path.string(), errno_text());
}

void move_entry(const Path& from, const Path& to) {
  check_written(std::rename(from.c_str(), to.c_str()) == 0, to);
}

std::vector<Path> smallest_first(std::vector<Path> entries) {
  std::ranges::sort(entries, {}, [](const Path& entry) {
    std::error_code error;
    const std::uintmax_t bytes = std::filesystem::file_size(entry, error);
    return std::pair(error ? 0 : bytes, entry);
  });
  return entries;
}

/// What an entry of the folder that holds `work` links to while it changes.
Path detour(const Path& work, const Path& entry) {
  return work.filename() / kCurrentLink / entry.filename();
}

/// Moves `entry`, if there is one, among the old entries, and leaves a link that leads there.
void divert(const Path& work, const Path& entry) {
  const Path kept = work / kOldEntries / entry.filename();
  const Path link = detour(work, entry);
  if (const Path text = link_text(entry); !text.empty()) {
    check_written(make_link(absolute(folder_of(entry) / text), kept), entry);
  } else if (is_present(entry) && !make_hard_link(entry, kept)) {
    // A subfolder has no second name.
    check_written(make_link(link, kept), entry);
    if (exchange_entries(entry, kept)) return;
    std::remove(kept.c_str());
    move_entry(entry, kept);
  }
  check_written(make_link(link, work / kSpareLink), entry);
  move_entry(work / kSpareLink, entry);
}

/// The entries that count: the old ones until the commit's decisive rename, and then the new.
std::vector<Path> entries_in_force(const Path& work) {
  const bool is_new =
      link_text(work / kCurrentLink) == kNewEntries || !is_folder(work / kOldEntries);
  const Path side = work / (is_new ? kNewEntries : kOldEntries);
  // A folder that came from elsewhere must not make us move files from outside it.
  return link_text(side).empty() ? smallest_first(entries_of(side)) : std::vector<Path>();
}

/// Puts those entries in their places, and removes `work`. It may be cut short and repeated.
void settle(const Path& work) {
  const Path folder = folder_of(work);
  const auto is_diverted = [&](const Path& entry) {
    return link_text(entry) == detour(work, entry);
  };
  for (const Path& source : entries_in_force(work)) {
    const Path entry = folder / source.filename();
    if (is_present(entry) && !is_diverted(entry)) continue;
    if (std::rename(source.c_str(), entry.c_str()) == 0 || exchange_entries(source, entry))
      continue;
    // A subfolder cannot be renamed over a link.
    if (is_folder(source)) std::remove(entry.c_str());
    move_entry(source, entry);
  }
  for (const Path& entry : entries_of(folder)) {
    if (is_diverted(entry)) std::remove(entry.c_str());
  }
  flush_folder(folder);
  // In this order, what is left of `work` never puts other entries in force.
  std::error_code error;
  for (const char* part : {kNewEntries, kOldEntries}) {
    if (!error) std::filesystem::remove_all(work / part, error);
  }
  if (!error) std::filesystem::remove_all(work, error);
}

}  // namespace

MadeFolders::MadeFolders(const Path& folder) {
  for (Path path = folder; path.has_relative_path() && !is_present(path);
       path = path.parent_path()) {
    made_.push_back(path);
  }
  try {
    make_folder(folder);
  } catch (const Error&) {
    remove_empty();
    throw;
  }
}

MadeFolders::~MadeFolders() { remove_empty(); }

void MadeFolders::remove_empty() const {
  // With the slash, only a folder goes.
  for (const Path& path : made_) std::remove((path / "").c_str());
}

StagedFolder::StagedFolder(const Path& target)
    : target_(target.has_filename() ? target : target.parent_path()),
      in_place_(is_folder(target_)),
      parents_(in_place_ ? target_ : folder_of(target_)) {
  const Path home = in_place_ ? target_ : folder_of(target_);
  settle_folder(home);
  // Other threads, and processes of other machines, may have the same number.
  for (int attempt = 0;; ++attempt) {
    work_ = home / fmt::format("{}{}.{}", kStagingPrefix, process_id(), attempt);
    std::error_code error;
    if (create_directory(work_, error)) break;
    if (error && error != std::errc::file_exists)
      fail("cannot write {}: {}", target_.string(), error.message());
  }
  lock_ = FileLock(work_ / "").file;
  path_ = work_ / kDraftEntries;
  make_folder(path_);
}

StagedFolder::~StagedFolder() {
  try {
    if (!work_.empty()) settle(work_);
  } catch (const std::exception&) {
    // The links still lead to a whole set, and the next to settle the folder tries again.
    return;
  }
}

void StagedFolder::commit(const std::function<bool(const std::string& name)>& is_outdated) {
  if (!in_place_) return rename_durably(path_, target_);
  std::set<Path> changing;
  for (const Path& entry : entries_of(path_)) changing.insert(target_ / entry.filename());
  for (const Path& entry : entries_of(target_)) {
    if (is_outdated && !is_staging(entry) && is_outdated(entry.filename())) changing.insert(entry);
  }
  std::vector<Path> entries = smallest_first({changing.begin(), changing.end()});
  std::ranges::reverse(entries);

  const Path old = work_ / kOldEntries;
  make_folder(old);
  move_entry(path_, work_ / kNewEntries);
  if (make_link(kOldEntries, work_ / kCurrentLink)) {
    for (const Path& entry : entries) divert(work_, entry);
    flush_folder(target_);
    check_written(make_link(kNewEntries, work_ / kSpareLink), target_);
    rename_durably(work_ / kSpareLink, work_ / kCurrentLink);
  } else {
    for (const Path& entry : entries) {
      if (is_present(entry)) move_entry(entry, old / entry.filename());
    }
    rename_durably(old, work_ / kDroppedEntries);
  }
  settle(work_);
  work_.clear();
}

bool is_staging(const Path& path) { return path.filename().string().starts_with(kStagingPrefix); }

void settle_folder(const Path& folder) {
  for (const Path& entry : entries_of(folder)) {
    // An empty one may be about to be locked.
    if (!is_staging(entry) || entries_of(entry).empty()) continue;
    if (!link_text(entry).empty()) continue;
    const FileLock lock(entry / "");
    if (lock.is_taken && status_of(lock.file.get()).is_own) settle(entry);
  }
}

}  // namespace graft
