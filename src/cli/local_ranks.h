#pragma once

#include <span>
#include <string>
#include <vector>

// --ranks N: the program starts itself N times, through mpirun.
namespace graft::cli {

/// Gives the job's exit status. Signals reach the ranks as they would reach one process.
int run_local_ranks(int ranks, std::span<const std::string> words);

/// In such a rank, the words of the program that started it. In any other process, its own.
std::vector<std::string> words_for_rank(std::vector<std::string> own);

}  // namespace graft::cli
