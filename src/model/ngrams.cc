#include "model/ngrams.h"

#include "ops/hyper_connections.h"
#include "ops/ngrams.h"
#include "ops/recurrence.h"

namespace graft {

void add_ngram_embeddings(Pass& pass, const BlockContext& block, const NgramSpec& spec,
                          Residual& streams) {
  const SublayerScope scope(pass);
  const NormSettings settings = block.streams_norm_settings();
  const Value embeddings = embed_ngrams(
      pass, block[Role::NgramEmbedding],
      {spec.multipliers, spec.sizes, spec.offsets, static_cast<TokenId>(spec.end_token)});
  const auto projected =
      linear(pass, embeddings, {&block[Role::NgramKey], &block[Role::NgramValue]});
  const Value keys = norm(pass, projected[0], block[Role::NgramKeyNorm], settings);
  const Value queries = norm(pass, streams, block[Role::NgramQueryNorm], settings);
  const Value gated = gate_values(pass, queries, keys, projected[1]);
  add_to_stream(pass, second_view(pass, gated), streams);

  const BlockKvCache* cache = block.cache(pass);
  const Value normalized = norm(pass, gated, block[Role::NgramConvolutionNorm], settings);
  const ConvolutionSettings convolution{Nonlinearity::Silu, spec.length,
                                        cache != nullptr ? cache->ngram_inputs : Matrix{}};
  add_to_stream(pass, convolve(pass, normalized, block[Role::NgramConvolution], convolution),
                streams);
}

}  // namespace graft
