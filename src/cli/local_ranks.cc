#include "cli/local_ranks.h"

#include <cstdlib>
#include <random>

#include "platform/child_process.h"
#include "platform/error.h"
#include "platform/open_file.h"
#include "platform/process.h"
#include "platform/signals.h"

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
  // In Open MPI 4, a user's jobs share one session folder, and a job that ends can remove it under
  // one that starts. mpirun makes and removes this one.
  if (environment("OMPI_MCA_orte_tmpdir_base").empty()) {
    std::random_device random;
    const Path own = temporary_folder() / fmt::format("graft-mpi-{:08x}{:08x}", random(), random());
    ::setenv("OMPI_MCA_orte_top_session_dir", own.c_str(), 0);
  }
}

}  // namespace

int run_local_ranks(int ranks, std::span<const std::string> words) {
  if (ranks > kMaxLocalRanks) fail_input("--ranks must be at most {} here", kMaxLocalRanks);
  prepare_environment(words);
  const auto [code, stops, reported] =
      run_job({"mpirun", "--quiet", "--oversubscribe", "--bind-to", "none", "-n",
               std::to_string(ranks).c_str(), own_program().c_str(), kMarker.data()});
  if (code == kNotStarted) fail_input("--ranks needs mpirun; install openmpi-bin");
  if (code == 0 || code == 2 || code == kStoppedStatus) return code;
  if (reported) return 1;
  if (stops == 2 || (stops == 1 && code == 128 + SIGUSR2)) return kStoppedStatus;
  if (code > 128) {
    fail("a rank was killed by signal {}; --resume goes on from the last checkpoint", code - 128);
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
