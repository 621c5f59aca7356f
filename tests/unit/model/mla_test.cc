// Latent attention's cached forms, at sizes and in types that the decoder's other tests lack.

#include <gtest/gtest.h>

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "generate/kv_cache.h"
#include "model/decoder.h"
#include "model/tiny_model.h"
#include "tensor/quantize.h"

namespace graft::testing {
namespace {

// More heads than one operation multiplies, and a latent of whole blocks.
ModelSpec many_heads() {
  const MlaSpec mixer{.heads = 35,
                      .kv_lora_rank = 64,
                      .qk_nope_head_dim = 3,
                      .qk_rope_head_dim = 4,
                      .value_size = 5,
                      .scale = 0.2F,
                      .rope = 0,
                      .epsilon = 0.1F};
  return {.vocabulary = 23,
          .hidden = 11,
          .max_positions = kPageTokens,
          .norm = {.epsilon = 0.1F},
          .rope_frequencies = {{0.7F, 0.1F}},
          .blocks = {{mixer, DenseFeedForwardSpec{.width = 7}}}};
}

double log_probability(std::span<const float> logits, TokenId token) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  return logits[token] - std::log(total);
}

TEST(LatentAttention, AbsorbsQuantizedWeightsAndLoraInABatchOfOldAndNewSequences) {
  constexpr Index kSequences = 140;
  constexpr Index kLength = 6;
  const ModelSpec spec = many_heads();
  std::vector<Row> rows = random_rows(std::vector<Index>(kSequences, kLength + 1), spec.vocabulary);
  for (Row& row : rows) std::fill(row.labels.begin(), row.labels.end() - 1, kNoLabel);
  const auto backend = make_cpu_backend(DType::F32, supported_isas().back(), 2);
  ThreadPool pool(1);

  for (const DType type : {DType::Q8_0, DType::Q4_0}) {
    SCOPED_TRACE(dtype_name(type));
    TinyModel model(spec, [](const Tensor&) { return true; });
    Weights& weights = model.weights();
    Matrix& up = weights[std::ranges::find(model.tensors(), Role::LatentUp,
                                           [](const Tensor& t) { return t.spec.role; })
                             ->module]
                     .weight.value;
    const std::span<const std::byte> bytes(up.data, storage_bytes(up.type, up.size()));
    const QuantizedTensor quantized = quantize({up.type, {up.rows, up.cols}, bytes}, type, pool);
    up = quantized.tensor.matrix();
    Decoder decoder(spec, weights, *backend);
    const std::span<const float> scores = decoder.score(model.batch_of(rows));
    const std::vector<float> expected(scores.begin(), scores.end());

    const KvCache cache(spec, *backend, kSequences, 1);
    std::vector<std::int32_t> pages(kSequences);
    Batch first{.cache = cache.blocks(), .adapter = model.loras()};
    Batch second = first;
    for (std::int32_t i = 0; i < kSequences; ++i) {
      pages[i] = i;
      const auto tokens = std::span(rows[i].tokens).first(kLength);
      const Index past = i < 8 ? i % 3 * 2 : 1 + i % 5;
      if (past > 0) first.add_cached(tokens, 0, past, Indices(pages).subspan(i, 1));
      second.add_cached(tokens, past, kLength - past, Indices(pages).subspan(i, 1));
    }
    decoder.logits(first);
    const Matrix logits = decoder.logits(second);
    for (Index i = 0; i < kSequences; ++i) {
      const std::span<const float> own(logits.floats(i), spec.vocabulary);
      ASSERT_NEAR(log_probability(own, rows[i].tokens.back()), expected[i], 2e-5) << i;
    }
  }
}

}  // namespace
}  // namespace graft::testing
