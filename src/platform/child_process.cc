#include "platform/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>

#include "platform/error.h"
#include "platform/process.h"
#include "platform/signals.h"

namespace graft {
namespace {

// Gives the child's end of a socket, or of a pipe to which it writes.
FileDescriptor connect_ends(FileDescriptor& own, bool is_socket) {
  std::array<int, 2> ends{};
  if ((is_socket ? ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data())
                 : ::pipe2(ends.data(), O_CLOEXEC)) != 0) {
    fail("cannot start a process: {}", errno_text());
  }
  own = FileDescriptor(ends[0]);
  return FileDescriptor(ends[1]);
}

std::string read_some(const FileDescriptor& pipe) {
  std::array<char, std::size_t{64} << 10> buffer;
  const ssize_t count = TEMP_FAILURE_RETRY(::read(pipe.get(), buffer.data(), buffer.size()));
  return {buffer.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0))};
}

// posix_spawn could not tie the job's life to ours.
[[noreturn]] void become_job(std::span<const char*> words, const sigset_t& mask, int errors) {
  // In a group of its own, it gets only the signals that are passed on.
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  for (const int signal : {SIGTTOU, SIGUSR1}) ::signal(signal, SIG_IGN);
  ::dup2(errors, STDERR_FILENO);
  ::sigprocmask(SIG_SETMASK, &mask, nullptr);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::execvp(words[0], const_cast<char* const*>(words.data()));
  ::_exit(127);
}

// mpirun gives up when its standard error breaks, and a run must not die because its log did. Tells
// whether an error was reported.
bool pass_on_messages(const FileDescriptor& pipe) {
  constexpr std::string_view kError = "\nerror: ";
  std::string recent = "\n";
  bool reported = false;
  for (std::string text; !(text = read_some(pipe)).empty();) {
    write_to(kStandardError, text);
    recent += text;
    reported = reported || recent.find(kError) != std::string::npos;
    recent.erase(0, recent.size() - std::min(recent.size(), kError.size()));
  }
  return reported;
}

JobEnding pass_on_signals(pid_t job, const sigset_t& awaited) {
  std::chrono::steady_clock::time_point first_stop;
  int stops = 0;
  int status = 0;
  for (int signal = 0; ::waitpid(job, &status, WNOHANG) == 0;) {
    ::sigwait(&awaited, &signal);
    const auto now = std::chrono::steady_clock::now();
    if (signal == SIGCHLD) continue;
    if (signal == SIGUSR1 || signal == SIGTSTP || signal == SIGCONT) {
      ::kill(job, signal);
      if (signal == SIGTSTP) ::raise(SIGSTOP);
    } else if (stops == 0) {
      first_stop = now;
      stops = 1;
      ::kill(job, SIGUSR2);
    } else if (signal != SIGHUP && now - first_stop > kSignalEcho) {
      stops = 2;
      ::kill(job, SIGTERM);
    }
  }
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), stops};
}

}  // namespace

ChildProcess::ChildProcess(std::vector<const char*> words) {
  const FileDescriptor its_input = connect_ends(requests_, true);
  const FileDescriptor its_output = connect_ends(answers_, false);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, its_input.get(), kStandardInput);
  ::posix_spawn_file_actions_adddup2(&actions, its_output.get(), kStandardOutput);
  ::posix_spawn_file_actions_adddup2(&actions, messages_.descriptor(), kStandardError);
  // In a group of its own, so that Ctrl-C is ours to answer. It ends with its pipe.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  words.push_back(nullptr);
  const int error = ::posix_spawnp(&process_, words[0], &actions, &attributes,
                                   const_cast<char* const*>(words.data()), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw InputError(std::strerror(error));
}

ChildProcess::~ChildProcess() {
  if (::waitpid(process_, nullptr, WNOHANG) != 0) return;
  ::kill(process_, SIGKILL);
  ::waitpid(process_, nullptr, 0);
}

void ChildProcess::send_file(int descriptor) const {
  char byte = 0;
  iovec data = {.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof descriptor)> control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = control.size();
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof descriptor);
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  if (TEMP_FAILURE_RETRY(::sendmsg(requests_.get(), &message, MSG_NOSIGNAL)) < 0) {
    ::shutdown(requests_.get(), SHUT_WR);
  }
}

std::string ChildProcess::read() const { return read_some(answers_); }

std::string ChildProcess::last_message() const {
  const std::int64_t size = messages_.size();
  std::string tail(std::min<std::int64_t>(size, 1024), '\0');
  messages_.read_at(size - std::ssize(tail), std::as_writable_bytes(std::span(tail)));
  if (tail.ends_with('\n')) tail.pop_back();
  return tail.substr(tail.rfind('\n') + 1);
}

JobEnding run_job(std::vector<const char*> words) {
  words.push_back(nullptr);
  sigset_t awaited;
  sigset_t before;
  ::sigemptyset(&awaited);
  for (const int signal : stop_signals()) ::sigaddset(&awaited, signal);
  for (const int signal : {SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGCHLD}) {
    ::sigaddset(&awaited, signal);
  }
  ::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &awaited, &before);
  FileDescriptor errors;
  FileDescriptor its_errors = connect_ends(errors, false);
  const pid_t job = ::fork();
  if (job < 0) fail("cannot start {}: {}", words[0], errno_text());
  if (job == 0) become_job(words, before, its_errors.get());
  its_errors = {};
  auto messages = std::async(std::launch::async, pass_on_messages, std::move(errors));
  JobEnding ending = pass_on_signals(job, awaited);
  ending.reported_error = messages.get();
  return ending;
}

}  // namespace graft
