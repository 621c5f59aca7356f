#include "data/columnar_input.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/paths.h"

namespace graft {
namespace {

constexpr const char* kColumnarScript =
#include "columnar_rows.py.inc"
    ;

// Gives an error number, or 0.
int start_process(pid_t& process, std::span<const char* const> words, std::array<int, 3> streams) {
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (int stream = 0; stream < 3; ++stream) {
    if (streams[stream] >= 0) ::posix_spawn_file_actions_adddup2(&actions, streams[stream], stream);
  }
  // In a group of its own, so that Ctrl-C is ours to answer. It ends with its pipe.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = ::posix_spawnp(&process, words[0], &actions, &attributes,
                                   const_cast<char* const*>(words.data()), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

std::string_view ColumnarInput::kind_of_file(std::string_view head) {
  using namespace std::string_view_literals;
  // A text may begin with these letters too.
  const bool is_binary = head.starts_with("PAR1\x15") || head.find('\0') != std::string_view::npos;
  if (head.starts_with("PAR1") && is_binary) return "a Parquet file";
  if (head.starts_with("ARROW1\0"sv) || head.starts_with("\xFF\xFF\xFF\xFF"))
    return "an Arrow file";
  return {};
}

bool ColumnarInput::is_folder_of_rows(const Path& path) {
  return std::ranges::any_of(entries_of(path), [](const Path& entry) {
    return entry.extension() == ".parquet" || entry.filename() == "dataset_dict.json" ||
           entry.filename() == "state.json";
  });
}

bool ColumnarInput::is_pattern(const Path& path) {
  return path.extension() == ".parquet" && path.stem().string().find('*') != std::string::npos &&
         !is_present(path);
}

ColumnarInput::ColumnarInput(std::string subject, const Path& path, int file)
    : subject_(std::move(subject)), messages_(::memfd_create("messages", MFD_CLOEXEC)) {
  std::array<int, 2> ends{};
  if (!messages_ || ::pipe2(ends.data(), O_CLOEXEC) != 0) fail("{}: {}", subject_, errno_text());
  rows_ = FileDescriptor(ends[0]);
  const FileDescriptor its_end(ends[1]);
  const char* chosen = std::getenv("GRAFT_PYTHON");
  const char* python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  const std::array<const char*, 5> words = {python, "-c", kColumnarScript,
                                            file < 0 ? path.c_str() : nullptr, nullptr};
  if (const int error = start_process(process_, words, {file, ends[1], messages_.get()})) {
    fail_input("{}: that needs Python with pyarrow, and {} does not start ({}); set GRAFT_PYTHON",
               subject_, python, std::strerror(error));
  }
}

ColumnarInput::~ColumnarInput() {
  if (::waitpid(process_, nullptr, WNOHANG) != 0) return;
  ::kill(process_, SIGKILL);
  ::waitpid(process_, nullptr, 0);
}

void ColumnarInput::check_whole() const {
  constexpr off_t kTail = 1024;
  std::string tail(kTail, '\0');
  const off_t start = std::max<off_t>(::lseek(messages_.get(), 0, SEEK_END) - kTail, 0);
  tail.resize(std::max<ssize_t>(::pread(messages_.get(), tail.data(), kTail, start), 0));
  if (tail.ends_with('\n')) tail.pop_back();
  const std::string last_line = tail.substr(tail.rfind('\n') + 1);
  if (last_line == "ok") return;
  fail_input("{}: {}", subject_, last_line.empty() ? "pyarrow ended early" : last_line);
}

}  // namespace graft
