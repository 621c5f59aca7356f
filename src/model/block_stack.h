#pragma once

#include <vector>

#include "model/block.h"

namespace graft {

enum class Direction : std::uint8_t { Forward, Backward };

/// Follows the loops over the blocks, for weights that are not always in place.
class BlockHooks {
 public:
  virtual ~BlockHooks() = default;

  /// Makes the block's weights readable until the next block's turn and, going backward, its
  /// gradients ready to be added to. kNoBlock comes first, for the modules outside the blocks,
  /// which stay.
  virtual void acquire(int block, Direction direction) = 0;
  virtual void gradients_ready(int block) = 0;
};

/// Takes embeddings to hidden states through a range of blocks. It knows no heads.
class BlockStack {
 public:
  /// `hooks` may be null.
  BlockStack(Range blocks, BlockHooks* hooks)
      : blocks_(blocks), hooks_(hooks), records_(blocks.count) {}

  void acquire(const Pass& pass, int block, Direction direction) const;

  /// Activation checkpointing: the first `checkpointed` blocks save only their input, and run again
  /// in `backward`.
  void forward(Pass& pass, BlockContext block, BlockState& state, int checkpointed);
  /// Unwinds the tape to where it stood before `forward`.
  void backward(Pass& pass, BlockContext block);

 private:
  struct Record {
    /// Only of a checkpointed block.
    std::optional<BlockState> input;
    bool runs_backward = false;
    std::size_t tape_mark = 0;
    Index saved_mark = 0;
  };

  Range blocks_;
  BlockHooks* hooks_;
  std::vector<Record> records_;
};

}  // namespace graft
