#include "model/decoder.h"

#include "model/balance.h"
#include "ops/attention.h"

namespace graft {

Decoder::Decoder(const ModelSpec& spec, const Weights& weights, Backend& backend,
                 DecoderShard model_shard)
    : spec_(spec),
      weights_(weights),
      backend_(backend),
      model_shard_(std::move(model_shard)),
      own_blocks_(model_shard_.blocks.value_or(Range{0, std::ssize(spec.blocks)})),
      blocks_(spec.blocks.size()),
      result_(backend),
      partial_output_(backend),
      counts_(backend),
      probabilities_(backend) {}

std::span<const float> Decoder::score(const Batch& batch) {
  check_weights();
  run(batch, Goal::Score, {});
  const std::span<const float> scores = results();
  check_weights();
  return scores;
}

std::span<const float> Decoder::train(const Batch& batch, const BackwardSettings& settings) {
  forward(batch, settings);
  backward();
  return results();
}

void Decoder::forward(const Batch& batch, const BackwardSettings& settings) {
  run(batch, Goal::Train, settings);
}

void Decoder::backward() {
  if (pass_) run_backward(*pass_);
  pass_.reset();
}

Matrix Decoder::logits(const Batch& batch, const Weights* weights) {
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
  run_forward(rehearsal, goal, settings);
  run_backward(rehearsal);
  return {saved.peak(), scratch.peak(), backend_.caps().has_workspace ? rehearsal.workspace : 0};
}

void Decoder::reserve(const PassMemory& memory) {
  // Other ranks' tokens decide how many rows come to this one's experts.
  Arena::Overflow overflow;
  if (!model_shard_.peers.experts.alone()) {
    overflow = [this](Index bytes) { return backend_.allocate(bytes); };
  }
  const auto grow = [&](Arena& arena, Index& capacity, Index bytes) {
    if (arena.peak() > capacity) bytes = std::max(bytes, arena.peak() + arena.peak() / 16);
    if (bytes <= capacity) return;
    arena = {};
    capacity = 0;
    arena = Arena(backend_.allocate(bytes), bytes, overflow);
    capacity = bytes;
  };
  grow(saved_, reserved_.saved, memory.saved);
  grow(scratch_, reserved_.scratch, memory.scratch);
}

Matrix Decoder::run(const Batch& batch, Goal goal, const BackwardSettings& settings) {
  batch_ = &batch;
  pass_.reset();
  finish_sends();
  // This ends the last pass's, whose memory is about to be used again.
  for (Readback* values : {&result_, &partial_output_, &counts_, &probabilities_})
    values->start({});
  if (batch.size() == 0) return {};
  reserve(measure(batch, goal, settings));
  saved_.rewind(0);
  scratch_.rewind(0);
  if (goal == Goal::Logits && batch.size() == std::ssize(batch.spans)) backend_.expect_repeat();
  Pass& pass = pass_.emplace(&backend_, backend_.compute_type(), batch, saved_, scratch_, tape_);
  const Matrix result = run_forward(pass, goal, settings);
  if (goal != Goal::Logits) result_.start(result);
  partial_output_.start(last_share_);
  if (has_head() && routers_ != nullptr) {
    counts_.start(routers_->counts);
    probabilities_.start(routers_->probabilities);
  }
  return result;
}

std::span<const float> Decoder::results() {
  const std::span<const float> counts = counts_.finish();
  balance_loss_ =
      counts.empty() ? 0 : balance_loss_of(counts, probabilities_.finish(), spec_, *batch_);
  partial_values_ = partial_output_.finish();
  return result_.finish();
}

void Decoder::begin_pass(Pass& pass, const BackwardSettings& settings) {
  tape_.clear();
  pass.vocabulary_slice = backend_.caps().vocabulary_slice;
  pass.low_precision = settings.low_precision;
  pass.peers = &model_shard_.peers;
  pass.peers->traffic = {};
  state_ = BlockState::make(pass, spec_);
  checkpointed_blocks_ = pass.recording ? settings.checkpointed_blocks : 0;
  routers_ = nullptr;
  last_share_ = {};
  if (pass.recording) {
    // Every rank of a tensor group adds the balancing loss's gradient.
    const float scale = settings.balance_scale / static_cast<float>(model_shard_.peers.tensor.size);
    routers_ = tape_.keep(start_routers(pass, spec_, settings.combine_gradient, scale));
  }
  if (pass.recording && model_shard_.keeps_partial_output && has_head()) {
    last_share_ = pass.scratch.take(DType::F32, pass.batch.size(), state_.hidden.data.cols);
  }
  rope_tables_.clear();
  for (const std::vector<float>& frequencies : spec_.rope_frequencies) {
    rope_tables_.push_back(rope_table(pass, [&](Index length) -> std::span<const float> {
      return spec_.long_rope.applies_to(length) ? spec_.long_rope.frequencies : frequencies;
    }));
  }
}

Matrix Decoder::run_forward(Pass& pass, Goal goal, const BackwardSettings& settings) {
  const Index outputs = has_head() ? std::ssize(pass.batch.output_rows) : 0;
  pass.recording = goal == Goal::Train;
  // What is taken here lasts the whole pass.
  const Index vocabulary = stand_in_ != nullptr ? stand_in_->vocabulary() : spec_.vocabulary;
  const Matrix result =
      pass.scratch.take(DType::F32, outputs, goal == Goal::Logits ? vocabulary : 1);
  begin_pass(pass, settings);

  acquire(pass, kNoBlock, Direction::Forward);
  const BlockContext outer = context(kNoBlock);
  if (own_blocks_.first == 0) {
    embed_inputs(pass, outer, state_);
  } else {
    link_.receive_state(pass, state_, routers_);
    if (pass.recording && model_shard_.earlier_stages_train) state_.expect_all_gradients();
  }
  forward_blocks(pass);
  if (!has_head())
    link_.send_state(pass, state_, routers_, settings.backward_follows && takes_gradient());
  head_mark_ = tape_.mark();
  if (outputs == 0) return {};

  const SublayerScope scope(pass);
  const Value x = head_input(pass, outer, state_);
  const Head head{outer[Role::Head], spec_.logit_soft_cap};
  if (goal == Goal::Logits) {
    head_logits(pass, x, head, result);
  } else {
    dlogprobs_.assign(outputs, -settings.loss_scale);
    head_loss(pass, x, head, dlogprobs_, result);
  }
  return result;
}

void Decoder::run_backward(Pass& pass) {
  if (routers_ == nullptr) return;
  routers_->tallies = false;
  acquire(pass, kNoBlock, Direction::Backward);
  if (takes_gradient()) {
    finish_sends();
    link_.receive_gradient(pass, state_, *routers_);
  }
  tape_.unwind(head_mark_, pass);
  backward_blocks(pass);
  tape_.unwind(0, pass);
  if (model_shard_.earlier_stages_train) link_.send_gradient(pass, state_, *routers_);
}

void Decoder::forward_blocks(Pass& pass) {
  const bool training = pass.recording;
  for (auto index = static_cast<int>(own_blocks_.first); index < own_blocks_.end(); ++index) {
    const bool recomputed = is_checkpointed(index);
    blocks_[index] = {
        .input = recomputed ? state_.checkpoint(pass) : BlockState{},
        .runs_backward = training && (state_.needs_gradient() || weights_.trains(index)),
        .tape_mark = tape_.mark(),
        .saved_mark = pass.saved.mark()};
    pass.recording = training && !recomputed;
    acquire(pass, index, Direction::Forward);
    BlockContext block = context(index);
    if (index + 1 == std::ssize(blocks_)) block.output_share = last_share_;
    run_block(pass, block, state_);
    if (recomputed && blocks_[index].runs_backward) state_.expect_gradient(spec_.blocks[index]);
  }
  pass.recording = training;
}

void Decoder::backward_blocks(Pass& pass) {
  for (auto index = static_cast<int>(own_blocks_.end()) - 1; index >= own_blocks_.first; --index) {
    BlockRecord& block = blocks_[index];
    if (block.runs_backward) acquire(pass, index, Direction::Backward);
    if (block.runs_backward && is_checkpointed(index)) {
      pass.saved.rewind(block.saved_mark);
      run_block(pass, context(index), block.input);
    }
    tape_.unwind(block.tape_mark, pass);
    if (block.runs_backward && model_shard_.hooks != nullptr && pass.computes()) {
      model_shard_.hooks->gradients_ready(index);
    }
  }
}

void Decoder::acquire(const Pass& pass, int block, Direction direction) const {
  if (model_shard_.hooks != nullptr && pass.computes())
    model_shard_.hooks->acquire(block, direction);
}

}  // namespace graft
