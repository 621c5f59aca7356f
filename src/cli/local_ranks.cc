#include "cli/local_ranks.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "base/error.h"
#include "base/file.h"
#include "cli/signals.h"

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

[[noreturn]] void become_mpirun(int ranks, const sigset_t& mask) {
  // In a group of its own, it gets only the signals that are passed on.
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  ::signal(SIGTTOU, SIG_IGN);
  ::sigprocmask(SIG_SETMASK, &mask, nullptr);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  std::error_code unknown;
  const std::string program = std::filesystem::read_symlink("/proc/self/exe", unknown);
  ::execlp("mpirun", "mpirun", "--quiet", "--oversubscribe", "--bind-to", "none", "-n",
           std::to_string(ranks).c_str(), program.c_str(), kMarker.data(), nullptr);
  ::_exit(kNotStarted);
}

}  // namespace

int run_local_ranks(int ranks, std::span<const std::string> words) {
  if (ranks > kMaxLocalRanks) fail_input("--ranks must be at most {} here", kMaxLocalRanks);
  prepare_environment(words);
  sigset_t awaited;
  sigset_t before;
  ::sigemptyset(&awaited);
  for (const int signal : stop_signals()) ::sigaddset(&awaited, signal);
  for (const int signal : {SIGUSR1, SIGUSR2, SIGCHLD}) ::sigaddset(&awaited, signal);
  ::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &awaited, &before);
  const pid_t mpirun = ::fork();
  if (mpirun < 0) fail("cannot start mpirun: {}", errno_text());
  if (mpirun == 0) become_mpirun(ranks, before);

  std::optional<std::chrono::steady_clock::time_point> first_stop;
  int status = 0;
  for (int signal = 0; ::waitpid(mpirun, &status, WNOHANG) == 0;) {
    ::sigwait(&awaited, &signal);
    const auto now = std::chrono::steady_clock::now();
    if (signal == SIGCHLD) continue;
    if (signal == SIGUSR1) {
      ::kill(mpirun, SIGUSR1);
    } else if (!first_stop) {
      first_stop = now;
      ::kill(mpirun, SIGUSR2);
    } else if (signal != SIGHUP && now - *first_stop > kSignalEcho) {
      ::kill(mpirun, SIGTERM);
    }
  }
  const int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  if (code == kNotStarted) fail_input("--ranks needs mpirun; install openmpi-bin");
  if (code == 0 || code == 2) return code;
  if (first_stop || code == kStoppedStatus) return kStoppedStatus;
  if (code > 128) {
    fail("a rank was killed by signal {}; --resume goes on from the last save", code - 128);
  }
  return 1;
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
