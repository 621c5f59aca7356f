#include "server/adapters/adapter_folder.h"

#include <algorithm>
#include <set>

#include "adapters/adapter.h"
#include "base/paths.h"
#include "platform/error.h"

namespace graft::server {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxPathBytes = 4096;

// Opening a pipe or a device could hold up every later load.
void check_kind(fs::file_status status, const Path& given) {
  if (!fs::exists(status) || fs::is_directory(status) || fs::is_regular_file(status)) return;
  fail_input("{} is neither a folder nor a regular file; remove it", given.string());
}

}  // namespace

AdapterFolder::AdapterFolder(const Path& root, Use use)
    : title_(use == Use::Store ? "the store's folder" : option("adapter-dir")) {
  if (root.empty() && use == Use::Server) return;
  std::error_code error;
  root_ = fs::canonical(root, error);
  if (error || !fs::is_directory(root_, error)) {
    fail_input("{} {} is not a folder", title_, root.string());
  }
  if (is_adapter_folder(root_)) {
    fail_input("{} {} is itself an adapter; name its parent{}", title_, root.string(),
               use == Use::Server ? ", or use " + option("adapter", "NAME=" + root.string()) : "");
  }
}

void AdapterFolder::refuse_outside(const Path& path) const {
  fail_input("{} lies outside {}, or links to there; copy it in", path.string(), title_);
}

std::vector<std::string> AdapterFolder::names() const {
  std::set<std::string> names;
  for (const Path& path : entries_of(root_)) {
    std::string name = path.extension() == ".gguf" ? path.stem() : path.filename();
    if (find(name)) names.insert(std::move(name));
  }
  return {names.begin(), names.end()};
}

std::optional<Path> AdapterFolder::find(std::string_view name) const {
  if (root_.empty() || !is_adapter_name(name) || name.starts_with('.') ||
      name.find('/') != std::string_view::npos) {
    return std::nullopt;
  }
  if (is_adapter_folder(root_ / name)) return root_ / name;
  const Path file = root_ / (std::string(name) + ".gguf");
  return is_file(file) ? std::optional(file) : std::nullopt;
}

bool AdapterFolder::holds(const Path& resolved) const {
  return std::ranges::mismatch(root_, resolved).in1 == root_.end();
}

Path AdapterFolder::resolve(const Path& path) const {
  if (root_.empty()) fail_input("adapters can be loaded only from @adapter-dir, which is not set");
  if (path.native().size() > kMaxPathBytes || path.native().find('\0') != std::string::npos) {
    fail_input("the adapter's path is too long, or holds a zero byte");
  }
  // What lies outside gets one answer, whether it exists or not.
  std::error_code error;
  const Path resolved = fs::weakly_canonical(root_ / path, error);
  if (error || !holds(resolved)) refuse_outside(path);
  Path real = fs::canonical(resolved, error);
  if (error) fail_input("there is no {} under {}", path.string(), title_);
  if (!holds(real)) refuse_outside(path);
  const fs::file_status status = fs::status(real, error);
  check_kind(status, path);
  if (fs::is_directory(status)) check_entries(real, path);
  return real;
}

// Templates may lie one folder down.
void AdapterFolder::check_entries(const Path& folder, const Path& given) const {
  std::error_code error;
  fs::recursive_directory_iterator entry(folder,
                                         fs::directory_options::follow_directory_symlink |
                                             fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    std::error_code gone;
    const Path shown = given / entry->path().lexically_relative(folder);
    if (entry->is_symlink(gone)) {
      const Path target = fs::canonical(entry->path(), gone);
      if (!gone && !holds(target)) refuse_outside(shown);
    }
    check_kind(entry->status(gone), shown);
  }
  if (error) fail_input("cannot read {}: {}", given.string(), error.message());
}

}  // namespace graft::server
