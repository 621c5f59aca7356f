#pragma once

#include <array>
#include <list>
#include <vector>

#include "backend/cuda/driver.h"
#include "base/function_ref.h"

namespace graft::cuda {

/// CUDA graphs of the lists of commands that recur. A list is known by its bytes, so no caller has
/// to tell when a graph still fits.
class Graphs {
 public:
  /// `issue` puts the commands on `stream`. It is called the first time, captured the second, and
  /// from then on the graph runs instead.
  void run(std::span<const std::byte> commands, CUstream stream, FunctionRef<void()> issue);

 private:
  struct Graph {
    std::vector<std::byte> commands;
    Owned<CUgraphExec> executable;
  };

  bool was_seen(std::span<const std::byte> commands);

  /// The latest used first.
  std::list<Graph> graphs_;
  std::array<std::uint64_t, 16> seen_{};
  std::size_t seen_count_ = 0;
};

}  // namespace graft::cuda
