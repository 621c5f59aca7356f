#include "cli/local_ranks.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <future>

#include "cli/signals.h"
#include "platform/error.h"
#include "platform/file.h"

namespace graft::cli {
namespace {

constexpr int kMaxLocalRanks = 512;
constexpr int kNotStarted = 127;
// mpirun would take a ":" or an "-mca" among the user's words for its own, so they travel in the
// environment, and this stands for them.
constexpr std::string_view kMarker = "local-rank";

std::string variable_of_word(std::size_t index) { return fmt::format("GRAFT_WORD_{}", index); }

void prepare_environment(std::span<const std::string> words) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    ::setenv(variable_of_word(i).c_str(), words[i].c_str(), 1);
  }
  ::unsetenv(variable_of_word(words.size()).c_str());
  // Containers run as root. And ranks on one machine need no search for a network.
  for (const auto& [name, value] : {std::pair{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                                    {"OMPI_MCA_pml", "ob1"},
                                    {"OMPI_MCA_btl", "self,vader"}}) {
    ::setenv(name, value, 0);
  }
}

[[noreturn]] void become_mpirun(int ranks, const sigset_t& mask, int errors) {
  // In a group of its own, it gets only the signals that are passed on.
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  for (const int signal : {SIGTTOU, SIGUSR1}) ::signal(signal, SIG_IGN);
  ::dup2(errors, STDERR_FILENO);
  ::sigprocmask(SIG_SETMASK, &mask, nullptr);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  std::error_code unknown;
  const std::string program = std::filesystem::read_symlink("/proc/self/exe", unknown);
  ::execlp("mpirun", "mpirun", "--quiet", "--oversubscribe", "--bind-to", "none", "-n",
           std::to_string(ranks).c_str(), program.c_str(), kMarker.data(), nullptr);
  ::_exit(kNotStarted);
}

// mpirun gives up when its standard error breaks, and a run must not die because its log did. Tells
// whether an error was reported.
bool pass_on_messages(const FileDescriptor& pipe) {
  constexpr std::string_view kError = "\nerror: ";
  std::array<char, 4096> buffer{};
  std::string recent = "\n";
  bool reported = false;
  for (ssize_t count = 0; (count = ::read(pipe.get(), buffer.data(), buffer.size())) > 0;) {
    [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, buffer.data(), count);
    recent.append(buffer.data(), count);
    reported = reported || recent.find(kError) != std::string::npos;
    recent.erase(0, recent.size() - std::min(recent.size(), kError.size()));
  }
  return reported;
}

struct Ending {
  int code = 0;
  int stop_signals = 0;
};

Ending pass_on_signals(pid_t mpirun, const sigset_t& awaited) {
  std::chrono::steady_clock::time_point first_stop;
  int stops = 0;
  int status = 0;
  for (int signal = 0; ::waitpid(mpirun, &status, WNOHANG) == 0;) {
    ::sigwait(&awaited, &signal);
    const auto now = std::chrono::steady_clock::now();
    if (signal == SIGCHLD) continue;
    if (signal == SIGUSR1 || signal == SIGTSTP || signal == SIGCONT) {
      ::kill(mpirun, signal);
      if (signal == SIGTSTP) ::raise(SIGSTOP);
    } else if (stops == 0) {
      first_stop = now;
      stops = 1;
      ::kill(mpirun, SIGUSR2);
    } else if (signal != SIGHUP && now - first_stop > kSignalEcho) {
      stops = 2;
      ::kill(mpirun, SIGTERM);
    }
  }
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), stops};
}

}  // namespace

int run_local_ranks(int ranks, std::span<const std::string> words) {
  if (ranks > kMaxLocalRanks) fail_input("--ranks must be at most {} here", kMaxLocalRanks);
  prepare_environment(words);
  sigset_t awaited;
  sigset_t before;
  ::sigemptyset(&awaited);
  for (const int signal : stop_signals()) ::sigaddset(&awaited, signal);
  for (const int signal : {SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGCHLD}) {
    ::sigaddset(&awaited, signal);
  }
  ::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &awaited, &before);
  std::array<int, 2> ends{};
  const pid_t mpirun = ::pipe2(ends.data(), O_CLOEXEC) == 0 ? ::fork() : -1;
  if (mpirun < 0) fail("cannot start mpirun: {}", errno_text());
  if (mpirun == 0) become_mpirun(ranks, before, ends[1]);
  ::close(ends[1]);
  auto messages = std::async(std::launch::async, pass_on_messages, FileDescriptor(ends[0]));

  const auto [code, stops] = pass_on_signals(mpirun, awaited);
  const bool reported = messages.get();
  if (code == kNotStarted) fail_input("--ranks needs mpirun; install openmpi-bin");
  if (code == 0 || code == 2 || code == kStoppedStatus) return code;
  if (reported) return 1;
  if (stops == 2 || (stops == 1 && code == 128 + SIGUSR2)) return kStoppedStatus;
  if (code > 128) {
    fail("a rank was killed by signal {}; --resume goes on from the last save", code - 128);
  }
  fail("mpirun failed with status {}; to see why, run `mpirun -n {} graft ...` yourself", code,
       ranks);
}

std::vector<std::string> words_for_rank(std::vector<std::string> own) {
  if (own.size() != 1 || own[0] != kMarker) return own;
  std::vector<std::string> words;
  while (const char* word = std::getenv(variable_of_word(words.size()).c_str())) {
    words.emplace_back(word);
  }
  return words.empty() ? own : words;
}

}  // namespace graft::cli
