#include "model/block_stack.h"

namespace graft {

void BlockStack::acquire(const Pass& pass, int block, Direction direction) const {
  if (hooks_ != nullptr && pass.computes()) hooks_->acquire(block, direction);
}

void BlockStack::forward(Pass& pass, BlockContext block, BlockState& state, int checkpointed) {
  const bool training = pass.recording;
  for (Index i = 0; i < blocks_.count; ++i) {
    block.index = static_cast<int>(blocks_.first + i);
    const Record& record = records_[i] = {
        .input =
            training && i < checkpointed ? std::optional(state.checkpoint(pass)) : std::nullopt,
        .runs_backward =
            training && (state.needs_gradient() || block.weights.trains(block.index, pass)),
        .tape_mark = pass.tape.mark(),
        .saved_mark = pass.saved.mark()};
    pass.recording = training && !record.input;
    acquire(pass, block.index, Direction::Forward);
    run_block(pass, block, state);
    if (record.input && record.runs_backward) state.expect_gradient(block.spec.blocks[block.index]);
  }
  pass.recording = training;
}

void BlockStack::backward(Pass& pass, BlockContext block) {
  for (Index i = blocks_.count - 1; i >= 0; --i) {
    block.index = static_cast<int>(blocks_.first + i);
    Record& record = records_[i];
    if (record.runs_backward) acquire(pass, block.index, Direction::Backward);
    if (record.runs_backward && record.input) {
      pass.saved.rewind(record.saved_mark);
      run_block(pass, block, *record.input);
    }
    pass.tape.unwind(record.tape_mark, pass);
    if (record.runs_backward && hooks_ != nullptr && pass.computes())
      hooks_->gradients_ready(block.index);
  }
}

}  // namespace graft
