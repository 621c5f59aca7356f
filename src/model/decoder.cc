#include "model/decoder.h"

#include "model/balance.h"
#include "model/heads/language_model.h"
#include "ops/attention.h"

namespace graft {

Decoder::Decoder(const ModelSpec& spec, const Weights& weights, Backend& backend,
                 DecoderShard model_shard)
    : spec_(spec),
      weights_(weights),
      backend_(backend),
      model_shard_(std::move(model_shard)),
      own_blocks_(model_shard_.blocks.value_or(Range{0, std::ssize(spec.blocks)})),
      stack_(own_blocks_, model_shard_.hooks),
      result_(backend),

      counts_(backend),
      probabilities_(backend) {}

std::span<const float> Decoder::score(const Batch& batch, const PassSettings& settings) {
  run(batch, Goal::Score, settings);
  return results();
}

void Decoder::forward(const Batch& batch, const PassSettings& settings) {
  run(batch, Goal::Train, settings);
}

void Decoder::backward(std::span<const float> dlogprobs) {
  if (!pass_) return;
  pass_->dlogprobs = dlogprobs;
  run_backward(*pass_);
  pass_.reset();
}

Matrix Decoder::logits(const Batch& batch, const Weights* weights) {
  return run(batch, Goal::Logits, {.allows_int8_dots = true, .weights = weights});
}

PassMemory Decoder::measure(const Batch& batch, const PassSettings& settings) {
  return measure(batch, Goal::Train, settings);
}

PassMemory Decoder::measure(const Batch& batch, Goal goal, const PassSettings& settings) {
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

Matrix Decoder::run(const Batch& batch, Goal goal, const PassSettings& settings) {
  batch_ = &batch;
  pass_.reset();
  finish_sends();
  // This ends the last pass's, whose memory is about to be used again.
  for (Readback* values : {&result_, &counts_, &probabilities_}) values->start({});
  if (batch.size() == 0) return {};
  reserve(measure(batch, goal, settings));
  backend_.allows_int8_dots = settings.allows_int8_dots;
  saved_.rewind(0);
  scratch_.rewind(0);
  if (goal == Goal::Logits && batch.size() == std::ssize(batch.spans)) backend_.expect_repeat();
  Pass& pass = pass_.emplace(&backend_, backend_.compute_type(), batch, saved_, scratch_, tape_);
  const Matrix result = run_forward(pass, goal, settings);
  if (goal != Goal::Logits) result_.start(result);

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

  return result_.finish();
}

void Decoder::begin_pass(Pass& pass) {
  tape_.clear();
  pass.vocabulary_slice = backend_.caps().vocabulary_slice;
  pass.low_precision = settings_.low_precision;
  pass.observer = settings_.observer;
  pass.peers = &model_shard_.peers;
  pass.peers->traffic = {};
  state_ = BlockState::make(pass, spec_);

  routers_ = nullptr;

  if (pass.recording) {
    // Every rank of a tensor group adds the balancing loss's gradient.
    const float scale =
        settings_.balance_scale / static_cast<float>(model_shard_.peers.tensor.size);
    routers_ = tape_.keep(start_routers(pass, spec_, settings_.combine_gradient, scale));
  }
  rope_tables_.clear();
  for (const std::vector<float>& frequencies : spec_.rope_frequencies) {
    rope_tables_.push_back(rope_table(pass, [&](Index length) -> std::span<const float> {
      return spec_.long_rope.applies_to(length) ? spec_.long_rope.frequencies : frequencies;
    }));
  }
}

Matrix Decoder::run_forward(Pass& pass, Goal goal, const PassSettings& settings) {
  const Index outputs = has_head() ? std::ssize(pass.batch.output_rows) : 0;
  pass.recording = goal == Goal::Train;
  settings_ = settings;
  // What is taken here lasts the whole pass.
  const Index vocabulary =
      settings.weights != nullptr ? settings.weights->vocabulary() : spec_.vocabulary;
  const Matrix result =
      pass.scratch.take(DType::F32, outputs, goal == Goal::Logits ? vocabulary : 1);
  begin_pass(pass);

  stack_.acquire(pass, kNoBlock, Direction::Forward);
  const BlockContext outer = context();
  if (own_blocks_.first == 0) {
    embed_inputs(pass, outer, state_);
  } else {
    link_.receive_state(pass, state_, routers_);
    if (pass.recording && model_shard_.earlier_stages_train) state_.expect_all_gradients();
  }
  stack_.forward(pass, outer, state_, settings.checkpointed_blocks);
  if (has_head() && pass.observer != nullptr)
    pass.observer->on_hidden_states(pass, state_.hidden.data);
  if (!has_head())
    link_.send_state(pass, state_, routers_, settings.backward_follows && takes_gradient());
  head_mark_ = tape_.mark();
  if (outputs == 0) return {};

  run_language_model_head(pass, outer, state_,
                          goal == Goal::Logits ? HeadOutput::Logits : HeadOutput::Logprobs, result);
  return result;
}

void Decoder::run_backward(Pass& pass) {
  if (routers_ == nullptr) return;
  routers_->tallies = false;
  stack_.acquire(pass, kNoBlock, Direction::Backward);
  if (takes_gradient()) {
    finish_sends();
    link_.receive_gradient(pass, state_, *routers_);
  }
  tape_.unwind(head_mark_, pass);
  stack_.backward(pass, context());
  tape_.unwind(0, pass);
  if (model_shard_.earlier_stages_train) link_.send_gradient(pass, state_, *routers_);
}

}  // namespace graft
