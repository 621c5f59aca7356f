#pragma once

#include <deque>

#include "base/function_ref.h"
#include "parallel/rank_weights.h"

namespace graft {

/// Runs a rank's passes through its stage, which may be the whole model. The schedule is one
/// forward, one backward: a stage runs as many passes ahead as there are stages after it.
class Pipeline {
 public:
  /// It is told of each forward pass by its number, and says whether to go on.
  using OnForward = FunctionRef<bool(std::size_t, std::span<const float> logprobs, const Decoder&)>;

  Pipeline(RankWeights& weights, const RankGroup& stages, Backend& backend,
           bool keeps_partial_output);

  /// The most passes that have gone forward and not yet back. Each needs its own memory.
  int in_flight() const { return static_cast<int>(decoders_.size()); }
  /// For measuring.
  Decoder& decoder() { return decoders_.front(); }
  void reserve(const PassMemory& memory);

  /// All ranks must run `count` passes, since they serve one another's. So after its own `batches`
  /// a rank runs a token that counts for nothing. Once any rank of `world` has said not to go on,
  /// all end a few passes later, with a gradient that is of no use.
  void train(std::span<const Batch> batches, std::size_t count, const BackwardSettings& settings,
             const RankGroup& world, OnForward on_forward);
  void score(std::span<const Batch> batches, std::size_t count, OnForward on_forward);

 private:
  Decoder& decoder_of(std::size_t pass) { return decoders_[pass % decoders_.size()]; }
  void finish_sends();

  RankWeights& weights_;
  std::size_t stages_;
  std::deque<Decoder> decoders_;
  Batch filler_;
};

}  // namespace graft
