#pragma once

#include <deque>

#include "base/function_ref.h"
#include "parallel/rank_weights.h"

namespace graft {

/// Runs a rank's micro-batches through its stage, which may be the whole model. The schedule is
/// 1F1B: a stage runs as many micro-batches ahead as there are stages after it.
class Pipeline {
 public:
  /// It is told of each micro-batch's forward pass, and says whether to go on.
  using OnForward = FunctionRef<bool(std::size_t, std::span<const float> logprobs, const Decoder&)>;
  /// The loss's gradient at a micro-batch's log-probabilities. Asking the decoder for those makes
  /// the host wait for the device.
  using GradientOf = FunctionRef<std::span<const float>(std::size_t, Decoder&)>;

  Pipeline(RankWeights& weights, const RankGroup& stages, Backend& backend);

  /// The most micro-batches that have gone forward and not yet back. Each needs its own memory.
  int in_flight() const { return static_cast<int>(decoders_.size()); }
  /// For measuring, and for generating on a rank that has the whole model.
  Decoder& decoder() { return decoders_.front(); }
  void reserve(const PassMemory& memory);

  /// All ranks must run `count` micro-batches, since they serve one another's. So after its own
  /// `batches` a rank runs a token that counts for nothing. Once any rank of `world` has said not
  /// to go on, all end a few micro-batches later, with a gradient that is of no use.
  void train(std::span<const Batch> batches, std::size_t count, const PassSettings& settings,
             const RankGroup& world, GradientOf gradient_of, OnForward on_forward);
  void score(std::span<const Batch> batches, std::size_t count, const PassSettings& settings,
             OnForward on_forward);

 private:
  Decoder& decoder_of(std::size_t index) { return decoders_[index % decoders_.size()]; }
  void finish_sends();

  RankWeights& weights_;
  std::size_t stages_;
  std::deque<Decoder> decoders_;
  Batch filler_;
};

}  // namespace graft
