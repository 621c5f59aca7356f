#include "server/state/state_folder.h"

#include "base/hash.h"
#include "base/paths.h"
#include "platform/error.h"
#include "platform/open_file.h"
#include "platform/process.h"

namespace graft::server {
namespace {

// Machines may share a home folder. Empty if there is none.
Path servers_folder() {
  const auto variable = [](const char* name) {
    const Path value = environment(name);
    return value.is_absolute() ? value : Path();
  };
  Path state = variable("XDG_STATE_HOME");
  if (state.empty() && variable("HOME").empty()) return {};
  if (state.empty()) state = variable("HOME") / ".local" / "state";
  return state / "graft" / "servers" / host_name();
}

std::string command_tag(const ServerOptions& options, const Path& model) {
  Sha256 hasher;
  std::error_code gone;
  for (const Path& path : {std::filesystem::current_path(gone), model, options.adapter_dir}) {
    hasher.add_text(path.native());
  }
  hasher.add_text(options.host);
  hasher.add_text(options.model_name);
  for (const auto& [name, path] : options.adapters) {
    hasher.add_text(name);
    hasher.add_text(path.native());
  }
  return "+" + to_hex(hasher.finish()).substr(0, 16);
}

// Absent if another server holds it. Some network file systems have no locks.
FileDescriptor lock_folder(const Path& folder) {
  FileLock lock(folder / "lock", false, 0600);
  if (!lock.file) fail_input("cannot write to {}: {}", folder.string(), errno_text());
  return lock.is_busy ? FileDescriptor() : std::move(lock.file);
}

}  // namespace

StateFolder::StateFolder(const ServerOptions& options, const Path& model,
                         const std::string& address, Reporter& reporter) {
  if (!options.state_dir.empty()) {
    path_ = options.state_dir / "published";
    make();
  } else if (const Path servers = servers_folder(); !servers.empty()) {
    const std::string command = command_tag(options, model);
    path_ = servers / (options.port == 0 ? address + command : address);
    take_over(address, command, options.port == 0, reporter);
  }
}

// A server that took any port may also come back with that port by its number.
void StateFolder::take_over(const std::string& address, const std::string& command, bool any_port,
                            Reporter& reporter) {
  if (is_folder(path_)) {
    lock_ = lock_folder(path_);
    return;
  }
  std::vector<std::pair<Path, FileDescriptor>> found;
  for (const Path& folder : entries_of(path_.parent_path())) {
    const std::string name = folder.filename();
    if (any_port ? !name.ends_with(command) : !name.starts_with(address + "+")) continue;
    if (FileDescriptor lock = lock_folder(folder)) found.emplace_back(folder, std::move(lock));
  }
  if (found.size() > 1) {
    reporter.warning(format_message(
        "{} earlier servers were started like this one, so it takes none of their published "
        "adapters, which are in {}; give each its own @port or @state-dir",
        found.size(), path_.parent_path().string()));
  }
  if (found.size() != 1) return;
  rename_durably(found.front().first, path_);
  lock_ = std::move(found.front().second);
}

const Path& StateFolder::make() {
  if (lock_) return path_;
  if (path_.empty()) fail_input("neither XDG_STATE_HOME nor HOME is set");
  make_private_folder(path_);
  lock_ = lock_folder(path_);
  if (!lock_) {
    fail_input("another server is using {}; give each its own @state-dir", path_.string());
  }
  return path_;
}

}  // namespace graft::server
