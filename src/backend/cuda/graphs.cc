#include "backend/cuda/graphs.h"

#include <algorithm>
#include <cstring>

#include "base/hash.h"

namespace graft::cuda {
namespace {

Owned<CUgraphExec> capture(CUstream stream, FunctionRef<void()> issue) {
  // Other threads may go on copying and allocating.
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        "begin a graph");
  CUgraph captured = nullptr;
  try {
    issue();
  } catch (...) {
    driver().cuStreamEndCapture(stream, &captured);
    const Owned<CUgraph> dropped(captured);
    throw;
  }
  check(driver().cuStreamEndCapture(stream, &captured), "end a graph");
  const Owned<CUgraph> graph(captured);
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiate(&executable, graph.get(), 0), "build a graph");
  return Owned<CUgraphExec>(executable);
}

}  // namespace

bool Graphs::was_seen(std::span<const std::byte> commands) {
  const std::uint64_t hash = hash_bytes(commands);
  if (std::ranges::count(seen_, hash) > 0) return true;
  seen_[seen_count_++ % seen_.size()] = hash;
  return false;
}

void Graphs::run(std::span<const std::byte> commands, CUstream stream, FunctionRef<void()> issue) {
  constexpr std::size_t kMaxGraphs = 64;
  const auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return graph.commands.size() == commands.size() &&
           std::memcmp(graph.commands.data(), commands.data(), commands.size()) == 0;
  });
  if (found != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, found);
  } else if (was_seen(commands)) {
    graphs_.push_front({{commands.begin(), commands.end()}, capture(stream, issue)});
    if (graphs_.size() > kMaxGraphs) graphs_.pop_back();
  } else {
    return issue();
  }
  check(driver().cuGraphLaunch(graphs_.front().executable.get(), stream), "run a graph");
}

}  // namespace graft::cuda
