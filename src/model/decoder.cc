#include "model/decoder.h"

#include "model/balance.h"
#include "ops/attention.h"

namespace graft {

Decoder::Decoder(const ModelSpec& spec, const Weights& weights, Backend& backend)
    : spec_(spec), weights_(weights), backend_(backend), blocks_(spec.blocks.size()) {}

std::span<const float> Decoder::score(const Batch& batch) { return run(batch, Goal::Score, {}); }

std::span<const float> Decoder::train(const Batch& batch, const BackwardSettings& settings) {
  return run(batch, Goal::Train, settings);
}

std::span<const float> Decoder::logits(const Batch& batch, const Weights* weights) {
  const std::unique_ptr<Decoder, void (*)(Decoder*)> reset(
      this, [](Decoder* decoder) { decoder->stand_in_ = nullptr; });
  stand_in_ = weights;
  return run(batch, Goal::Logits, {});
}

PassMemory Decoder::measure(const Batch& batch, const BackwardSettings& settings) {
  return measure(batch, Goal::Train, settings);
}

PassMemory Decoder::measure(const Batch& batch, Goal goal, const BackwardSettings& settings) {
  Arena saved;
  Arena scratch;
  Pass rehearsal(nullptr, backend_.compute_type(), batch, saved, scratch, tape_);
  run_pass(rehearsal, goal, settings);
  return {saved.peak(), scratch.peak()};
}

void Decoder::reserve(const PassMemory& memory) {
  const auto grow = [this](Arena& arena, Index& capacity, Index bytes) {
    if (bytes <= capacity) return;
    arena = {};
    capacity = 0;
    arena = Arena(backend_.allocate(bytes), bytes);
    capacity = bytes;
  };
  grow(saved_, reserved_.saved, memory.saved);
  grow(scratch_, reserved_.scratch, memory.scratch);
}

std::span<const float> Decoder::run(const Batch& batch, Goal goal,
                                    const BackwardSettings& settings) {
  balance_loss_ = 0;
  if (batch.size() == 0) return {};
  reserve(measure(batch, goal, settings));
  saved_.rewind(0);
  scratch_.rewind(0);
  Pass pass(&backend_, backend_.compute_type(), batch, saved_, scratch_, tape_);
  const Matrix result = run_pass(pass, goal, settings);
  result_.resize(result.size());
  if (result) backend_.download(result, result_);
  if (routers_ != nullptr && routers_->counts) {
    balance_loss_ = read_balance_loss(*routers_, spec_, batch, backend_, tallies_);
  }
  return result_;
}

Matrix Decoder::run_pass(Pass& pass, Goal goal, const BackwardSettings& settings) {
  const Batch& batch = pass.batch;
  const Index outputs = std::ssize(batch.output_rows);
  tape_.clear();
  pass.recording = goal == Goal::Train;

  // What is taken here lasts the whole pass.
  const Matrix result =
      pass.scratch.take(DType::F32, outputs, goal == Goal::Logits ? spec_.vocabulary : 1);
  BlockState state = BlockState::make(pass, spec_);
  RouterTraining* routers = nullptr;
  if (pass.recording) {
    routers =
        tape_.keep(start_routers(pass, spec_, settings.combine_gradient, settings.balance_scale));
  }
  routers_ = routers;
  rope_tables_.clear();
  for (const std::vector<float>& frequencies : spec_.rope_frequencies) {
    rope_tables_.push_back(rope_table(pass, [&](Index length) -> std::span<const float> {
      return spec_.long_rope.applies_to(length) ? spec_.long_rope.frequencies : frequencies;
    }));
  }

  const BlockContext outer = context(kNoBlock);
  embed_inputs(pass, outer, state);
  forward_blocks(pass, state, settings.recomputed_blocks);
  if (outputs == 0) return {};

  const std::size_t head_mark = tape_.mark();
  {
    const SublayerScope scope(pass);
    const Value x = head_input(pass, outer, state);
    const Head head{outer[Role::Head], spec_.logit_soft_cap};
    if (goal == Goal::Logits) {
      head_logits(pass, x, head, result);
    } else {
      head_loss(pass, x, head, settings.loss_scale, result);
    }
  }
  if (routers == nullptr) return result;

  routers->tallies = false;
  tape_.unwind(head_mark, pass);
  backward_blocks(pass, settings.recomputed_blocks);
  tape_.unwind(0, pass);
  return result;
}

void Decoder::forward_blocks(Pass& pass, BlockState& state, int recomputed_blocks) {
  const bool training = pass.recording;
  for (int index = 0; index < std::ssize(blocks_); ++index) {
    const bool recomputed = training && index < recomputed_blocks;
    blocks_[index] = {.input = recomputed ? state.checkpoint(pass) : BlockState{},
                      .tape_mark = tape_.mark(),
                      .saved_mark = pass.saved.mark()};
    pass.recording = training && !recomputed;
    run_block(pass, context(index), state);
    if (recomputed && (state.needs_gradient() || weights_.trains(index))) {
      state.expect_gradient(spec_.blocks[index]);
    }
  }
  pass.recording = training;
}

void Decoder::backward_blocks(Pass& pass, int recomputed_blocks) {
  for (int index = static_cast<int>(blocks_.size()) - 1; index >= 0; --index) {
    BlockRecord& block = blocks_[index];
    if (index < recomputed_blocks && (block.input.needs_gradient() || weights_.trains(index))) {
      pass.saved.rewind(block.saved_mark);
      run_block(pass, context(index), block.input);
    }
    tape_.unwind(block.tape_mark, pass);
  }
}

}  // namespace graft
