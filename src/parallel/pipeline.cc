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

Pipeline::Pipeline(RankWeights& weights, const RankGroup& stages, Backend& backend)
    : weights_(weights), stages_(stages.size), filler_{.adapter = weights.loras()} {
  const DecoderShard shard = weights.decoder_shard();
  for (int stage = stages.rank; stage < stages.size; ++stage) {
    decoders_.emplace_back(weights.model_shard().spec, weights.weights(), backend, shard);
  }
  const std::array<TokenId, 2> tokens{};
  filler_.add_labelled(tokens, tokens);
}

void Pipeline::reserve(const PassMemory& memory) {
  for (Decoder& decoder : decoders_) decoder.reserve(memory);
}

void Pipeline::train(std::span<const Batch> batches, std::size_t count,
                     const PassSettings& settings, const RankGroup& world, GradientOf gradient_of,
                     OnForward on_forward) {
  static constexpr std::array kNoGradient{0.0F};
  PassSettings own = settings;
  PassSettings for_nothing = settings;
  for_nothing.balance_scale = 0;
  for_nothing.observer = nullptr;
  const std::size_t ahead = decoders_.size() - 1;
  bool goes_on = true;
  // The first stage is up to that many micro-batches ahead of the last.
  StopVotes votes(world, stages_);
  for (std::size_t index = 0; index < count + ahead && (goes_on || !world.alone()); ++index) {
    if (!world.alone() && index > 0 && index + 1 < count && votes.carried(!goes_on)) {
      // One more, since a last micro-batch sums the gradients. It need not be a real one.
      count = index + 1;
      batches = batches.first(std::min(index, batches.size()));
    }
    Decoder& decoder = decoder_of(index);
    own.backward_follows = for_nothing.backward_follows = index >= ahead;
    if (index < batches.size()) {
      decoder.forward(batches[index], own);
    } else if (index < count) {
      decoder.forward(filler_, for_nothing);
    }
    if (index >= ahead) {
      const std::size_t back = index - ahead;
      weights_.set_last_micro_batch(back + 1 == count);
      decoder_of(back).backward(back < batches.size() ? gradient_of(back, decoder_of(back))
                                                      : kNoGradient);
    }
    // Only now, so that a GPU has the backward pass to work on while the host waits.
    if (index < batches.size()) goes_on = on_forward(index, decoder.results(), decoder);
  }
  votes.finish();
  finish_sends();
  weights_.finish_step();
}

void Pipeline::score(std::span<const Batch> batches, std::size_t count,
                     const PassSettings& settings, OnForward on_forward) {
  for (std::size_t index = 0; index < count; ++index) {
    Decoder& decoder = decoder_of(index);
    if (index < batches.size()) {
      on_forward(index, decoder.score(batches[index], settings), decoder);
    } else {
      decoder.score(filler_, settings);
    }
  }
  finish_sends();
}

void Pipeline::finish_sends() {
  for (Decoder& decoder : decoders_) decoder.finish_sends();
}

}  // namespace graft
