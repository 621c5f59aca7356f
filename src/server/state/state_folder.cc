#include "server/state/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/hash.h"
#include "base/paths.h"
#include "platform/error.h"

namespace graft::server {
namespace {

// Machines may share a home folder. Empty if there is none.
Path servers_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr && value[0] == '/' ? Path(value) : Path();
  };
  Path state = variable("XDG_STATE_HOME");
  if (state.empty() && variable("HOME").empty()) return {};
  if (state.empty()) state = variable("HOME") / ".local" / "state";
  std::array<char, 256> machine{};
  ::gethostname(machine.data(), machine.size() - 1);
  return state / "graft" / "servers" / machine.data();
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
  const Digest digest = hasher.finish();
  return "+" + to_hex(std::span(digest).first(8));
}

void make_private_folder(const Path& path) {
  if (path.empty() || is_folder(path)) return;
  make_private_folder(path.parent_path());
  if (::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) {
    fail_input("cannot create the folder {}: {}", path.string(), errno_text());
  }
}

// Absent if another server holds it. Some network file systems have no locks.
FileDescriptor lock_folder(const Path& folder) {
  FileDescriptor file(::open((folder / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!file) fail_input("cannot write to {}: {}", folder.string(), errno_text());
  if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return {};
  return file;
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
