#include "base/staged_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <set>

#include "base/paths.h"
#include "platform/error.h"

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

/// The lock lasts as long as its process, however that ends.
FileDescriptor lock_folder(const Path& path) {
  FileDescriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  return folder && ::flock(folder.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(folder)
                                                                 : FileDescriptor();
}

void flush_folder(const Path& path) {
  const FileDescriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::fsync(folder.get());
}

/// Empty for what is no link.
Path link_text(const Path& path) {
  std::error_code ignored;
  return std::filesystem::read_symlink(path, ignored);
}

bool exchange_entries(const Path& left, const Path& right) {
  return ::renameat2(AT_FDCWD, left.c_str(), AT_FDCWD, right.c_str(), RENAME_EXCHANGE) == 0;
}

void check_written(int status, const Path& path) {
  if (status != 0) fail("cannot write {}: {}", path.string(), errno_text());
}

void move_entry(const Path& from, const Path& to) {
  check_written(::rename(from.c_str(), to.c_str()), to);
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
    check_written(::symlink(absolute(folder_of(entry) / text).c_str(), kept.c_str()), entry);
  } else if (is_present(entry) && ::link(entry.c_str(), kept.c_str()) != 0) {
    // A subfolder has no second name.
    check_written(::symlink(link.c_str(), kept.c_str()), entry);
    if (exchange_entries(entry, kept)) return;
    ::unlink(kept.c_str());
    move_entry(entry, kept);
  }
  check_written(::symlink(link.c_str(), (work / kSpareLink).c_str()), entry);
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
    if (::rename(source.c_str(), entry.c_str()) == 0 || exchange_entries(source, entry)) continue;
    // A subfolder cannot be renamed over a link.
    if (is_folder(source)) ::unlink(entry.c_str());
    move_entry(source, entry);
  }
  for (const Path& entry : entries_of(folder)) {
    if (is_diverted(entry)) ::unlink(entry.c_str());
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
  for (const Path& path : made_) ::rmdir(path.c_str());
}

StagedFolder::StagedFolder(const Path& target)
    : target_(target.has_filename() ? target : target.parent_path()),
      in_place_(is_folder(target_)),
      parents_(in_place_ ? target_ : folder_of(target_)) {
  const Path home = in_place_ ? target_ : folder_of(target_);
  settle_folder(home);
  // Other threads, and processes of other machines, may have the same number.
  for (int attempt = 0;; ++attempt) {
    work_ = home / fmt::format("{}{}.{}", kStagingPrefix, ::getpid(), attempt);
    if (::mkdir(work_.c_str(), 0777) == 0) break;
    if (errno != EEXIST) fail("cannot write {}: {}", target_.string(), errno_text());
  }
  lock_ = lock_folder(work_);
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
  if (::symlink(kOldEntries, (work_ / kCurrentLink).c_str()) == 0) {
    for (const Path& entry : entries) divert(work_, entry);
    flush_folder(target_);
    check_written(::symlink(kNewEntries, (work_ / kSpareLink).c_str()), target_);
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
    const FileDescriptor lock = lock_folder(entry);
    struct stat status {};
    if (lock && ::fstat(lock.get(), &status) == 0 && status.st_uid == ::geteuid()) settle(entry);
  }
}

}  // namespace graft
