#include "data/columnar_input.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "platform/error.h"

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
    ::posix_spawn_file_actions_adddup2(&actions, streams[stream], stream);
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

// The file goes over open, since standard input has no name. If the process has gone, the next
// read says why.
void send_open_file(int socket, int file) {
  char byte = 0;
  iovec data = {.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(file))> control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = control.size();
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(file));
  std::memcpy(CMSG_DATA(header), &file, sizeof(file));
  if (TEMP_FAILURE_RETRY(::sendmsg(socket, &message, MSG_NOSIGNAL)) < 0) {
    ::shutdown(socket, SHUT_WR);
  }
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

ColumnarInput::~ColumnarInput() {
  if (process_ == 0 || ::waitpid(process_, nullptr, WNOHANG) != 0) return;
  ::kill(process_, SIGKILL);
  ::waitpid(process_, nullptr, 0);
}

void ColumnarInput::start() {
  const auto check = [&](bool done) {
    if (!done) fail("{}: {}", subject_, errno_text());
  };
  messages_ = FileDescriptor(::memfd_create("messages", MFD_CLOEXEC));
  std::array<int, 2> ends{};
  check(messages_ && ::pipe2(ends.data(), O_CLOEXEC) == 0);
  rows_ = FileDescriptor(ends[0]);
  const FileDescriptor its_output(ends[1]);
  check(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  requests_ = FileDescriptor(ends[0]);
  const FileDescriptor its_input(ends[1]);
  const char* chosen = std::getenv("GRAFT_PYTHON");
  const char* python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  const std::array<const char*, 4> words = {python, "-c", kColumnarScript, nullptr};
  pid_t process = 0;
  if (const int error =
          start_process(process, words, {its_input.get(), its_output.get(), messages_.get()})) {
    fail_input("{}: that needs Python with pyarrow, and {} does not start ({}); set GRAFT_PYTHON",
               subject_, python, std::strerror(error));
  }
  process_ = process;
}

void ColumnarInput::open(std::string subject, int file) {
  ensure(!in_file_, "the last file to have been read to its end");
  subject_ = std::move(subject);
  if (process_ == 0) start();
  send_open_file(requests_.get(), file);
  in_file_ = true;
}

std::string ColumnarInput::read() {
  if (!in_file_) return {};
  std::array<char, std::size_t{64} << 10> buffer;
  const ssize_t count = TEMP_FAILURE_RETRY(::read(rows_.get(), buffer.data(), buffer.size()));
  if (count <= 0) refuse();
  // A NUL ends each file's rows, and nothing follows it until the next request.
  in_file_ = buffer[count - 1] != '\0';
  return {buffer.data(), static_cast<std::size_t>(count) - (in_file_ ? 0 : 1)};
}

void ColumnarInput::refuse() const {
  constexpr off_t kTail = 1024;
  std::string tail(kTail, '\0');
  const off_t start = std::max<off_t>(::lseek(messages_.get(), 0, SEEK_END) - kTail, 0);
  tail.resize(std::max<ssize_t>(::pread(messages_.get(), tail.data(), kTail, start), 0));
  if (tail.ends_with('\n')) tail.pop_back();
  const std::string last_line = tail.substr(tail.rfind('\n') + 1);
  fail_input("{}: {}", subject_, last_line.empty() ? "pyarrow ended early" : last_line);
}

}  // namespace graft
