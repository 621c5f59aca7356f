#include "parallel/pipeline.h"

#include <algorithm>
#include <array>

namespace graft {
namespace {

/// The ranks' votes on giving a step up. A round is counted some rounds after it was cast, so that
/// it holds no rank back.
class StopVotes {
 public:
  StopVotes(const RankGroup& world, std::size_t lag) : world_(world), lag_(lag) {
    for (int rank = 0; rank < world.size; ++rank) places_.push_back({rank, 1});
  }

  /// All ranks get the same answer in the same round.
  bool carried(bool stop) {
    Round& round = rounds_.emplace_back(Round{std::vector(world_.size, std::byte{stop})});
    round.ticket = world_.comm->all_gather(&round.votes[world_.rank], round.votes.data(), places_);
    return rounds_.size() > lag_ && count_oldest();
  }

  void finish() {
    while (!rounds_.empty()) count_oldest();
  }

 private:
  struct Round {
    std::vector<std::byte> votes;
    Ticket ticket = 0;
  };

  bool count_oldest() {
    world_.comm->wait(rounds_.front().ticket);
    const bool any = std::ranges::max(rounds_.front().votes) != std::byte{0};
    rounds_.pop_front();
    return any;
  }

  const RankGroup& world_;
  std::size_t lag_;
  std::vector<Range> places_;
  std::deque<Round> rounds_;
};

}  // namespace

Pipeline::Pipeline(RankWeights& weights, const RankGroup& stages, Backend& backend,
                   bool keeps_partial_output)
    : weights_(weights), stages_(stages.size) {
  DecoderShard model_shard = weights.decoder_shard();
  model_shard.keeps_partial_output = keeps_partial_output;
  for (int stage = stages.rank; stage < stages.size; ++stage) {
    decoders_.emplace_back(weights.model_shard().spec, weights.weights(), backend, model_shard);
  }
  const std::array<TokenId, 2> tokens{};
  filler_.add_labelled(tokens, tokens);
}

void Pipeline::reserve(const PassMemory& memory) {
  for (Decoder& decoder : decoders_) decoder.reserve(memory);
}

void Pipeline::train(std::span<const Batch> batches, std::size_t count,
                     const BackwardSettings& settings, const RankGroup& world,
                     OnForward on_forward) {
  BackwardSettings own = settings;
  BackwardSettings for_nothing = settings;
  for_nothing.loss_scale = for_nothing.balance_scale = 0;
  const std::size_t ahead = decoders_.size() - 1;
  bool goes_on = true;
  // The first stage is up to that many passes ahead of the last.
  StopVotes votes(world, stages_);
  for (std::size_t pass = 0; pass < count + ahead && (goes_on || !world.alone()); ++pass) {
    if (!world.alone() && pass > 0 && pass + 1 < count && votes.carried(!goes_on)) {
      // One more, since a last pass sums the gradients. It need not be a real one.
      count = pass + 1;
      batches = batches.first(std::min(pass, batches.size()));
    }
    Decoder& decoder = decoder_of(pass);
    own.backward_follows = for_nothing.backward_follows = pass >= ahead;
    if (pass < batches.size()) {
      decoder.forward(batches[pass], own);
    } else if (pass < count) {
      decoder.forward(filler_, for_nothing);
    }
    if (pass >= ahead) {
      weights_.set_last_micro_batch(pass - ahead + 1 == count);
      decoder_of(pass - ahead).backward();
    }
    // Only now, so that a GPU has the backward pass to work on while the host waits.
    if (pass < batches.size()) goes_on = on_forward(pass, decoder.results(), decoder);
  }
  votes.finish();
  finish_sends();
  weights_.finish_step();
}

void Pipeline::score(std::span<const Batch> batches, std::size_t count, OnForward on_forward) {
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

void Pipeline::finish_sends() {
  for (Decoder& decoder : decoders_) decoder.finish_sends();
}

}  // namespace graft
