#include "parallel/pipeline.h"

#include <array>

namespace graft {

PassPipeline::PassPipeline(RankWeights& weights, const RankGroup& stages, Backend& backend,
                           bool keeps_partial_output)
    : weights_(weights) {
  DecoderShare share = weights.decoder_share();
  share.keeps_partial_output = keeps_partial_output;
  for (int stage = stages.rank; stage < stages.size; ++stage) {
    decoders_.emplace_back(weights.share().spec, weights.weights(), backend, share);
  }
  const std::array<TokenId, 2> tokens{};
  filler_.add_labelled(tokens, tokens);
}

void PassPipeline::reserve(const PassMemory& memory) {
  for (Decoder& decoder : decoders_) decoder.reserve(memory);
}

void PassPipeline::train(std::span<const Batch> batches, std::size_t count,
                         const BackwardSettings& settings, OnForward on_forward) {
  BackwardSettings own = settings;
  BackwardSettings for_nothing = settings;
  for_nothing.loss_scale = for_nothing.balance_scale = 0;
  const std::size_t ahead = decoders_.size() - 1;
  bool goes_on = true;
  for (std::size_t pass = 0; pass < count + ahead && goes_on; ++pass) {
    Decoder& decoder = decoder_of(pass);
    own.backward_follows = for_nothing.backward_follows = pass >= ahead;
    if (pass < batches.size()) {
      decoder.forward(batches[pass], own);
    } else if (pass < count) {
      decoder.forward(filler_, for_nothing);
    }
    if (pass >= ahead) {
      weights_.set_last_pass(pass - ahead + 1 == count);
      decoder_of(pass - ahead).backward();
    }
    // Only now, so that a GPU has the backward pass to work on while the host waits.
    if (pass < batches.size()) goes_on = on_forward(pass, decoder.results(), decoder);
  }
  finish_sends();
  weights_.finish_step();
}

void PassPipeline::score(std::span<const Batch> batches, std::size_t count, OnForward on_forward) {
  for (std::size_t pass = 0; pass < count; ++pass) {
    Decoder& decoder = decoder_of(pass);
    if (pass < batches.size()) {
      on_forward(pass, decoder.score(batches[pass]), decoder);
    } else {
      decoder.score(filler_);
    }
  }
  finish_sends();
}

void PassPipeline::finish_sends() {
  for (Decoder& decoder : decoders_) decoder.finish_sends();
}

}  // namespace graft
