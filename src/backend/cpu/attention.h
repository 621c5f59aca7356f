#pragma once

#include <vector>

#include "backend/cpu/token_attention.h"
#include "backend/cpu/workers.h"

namespace graft::cpu {

/// Flash attention: blocks of queries meet one page of keys at a time, so that no more than one
/// tile of scores ever exists.
class AttentionRunner {
 public:
  AttentionRunner(Workers& workers, Isa isa) : workers_(workers), token_(workers.kernels, isa) {}

  void run(const Attention& op);
  void run(const AttentionBackward& op);

 private:
  /// Where a span's part begins, among the tasks and among the rows of partial sums.
  struct Start {
    Index task = 0;
    Index row = 0;
  };

  std::size_t span_of_task(Index task) const;
  /// Runs as many of `spans` as have room for their partial sums, and says how many.
  std::size_t run_some(const Attention& op, std::span<const Span> spans);

  Workers& workers_;
  TokenAttention token_;
  std::vector<Start> starts_;
};

}  // namespace graft::cpu
