#include <gtest/gtest.h>

#include "backend/reference/reference_backend.h"
#include "model/decoder.h"
#include "model/tiny_model.h"

namespace graft::testing {
namespace {

/// SmolLM2-135M's shape.
ModelSpec real_spec(Index vocabulary) {
  const BlockSpec block{AttentionSpec{.heads = 9, .num_kv_heads = 3, .head_size = 64, .rope = 0},
                        DenseFeedForwardSpec{.width = 1536}};
  return {.vocabulary = vocabulary,
          .hidden = 576,
          .tied_head = true,
          .rope_frequencies = {std::vector<float>(32)},
          .blocks = std::vector(30, block)};
}

Index planned_bytes(Index vocabulary, const Selection& trains, Index tokens, int recomputed) {
  TinyModel model = TinyModel::without_values(real_spec(vocabulary), in_blocks, 16);
  model.train_only(trains);
  const auto backend = make_reference_backend(DType::BF16);
  const Row row{std::vector<TokenId>(tokens), std::vector<TokenId>(tokens)};
  return Decoder(model.spec(), model.weights(), *backend)
      .measure(model.batch_of({&row, 1}), {recomputed})
      .total();
}

TEST(PlannedMemory, GrowsWithTheRowAndNotWithItsSquare) {
  for (const auto trains : {lora, everything}) {
    for (const int recomputed : {0, 30}) {
      const Index short_row = planned_bytes(49152, trains, 512, recomputed);
      const Index long_row = planned_bytes(49152, trains, 5120, recomputed);
      EXPECT_LE(long_row, 11 * short_row);
      EXPECT_GT(long_row, 5120 * 576 * 30) << "less than a byte for each block's every input";
    }
  }
}

TEST(PlannedMemory, DoesNotGrowWithTheVocabulary) {
  for (const auto trains : {lora, everything}) {
    EXPECT_EQ(planned_bytes(262144, trains, 512, 30), planned_bytes(32000, trains, 512, 30));
  }
}

TEST(PlannedMemory, ShrinksWithEachBlockThatRunsAgain) {
  Index last = planned_bytes(49152, lora, 512, 0);
  // The last block is in memory either way.
  for (const int recomputed : {1, 15, 29}) {
    const Index bytes = planned_bytes(49152, lora, 512, recomputed);
    EXPECT_LT(bytes, last) << recomputed;
    last = bytes;
  }
}

TEST(PlannedMemory, OfOneLongRowHoldsManyShortOnes) {
  for (const Kind kind : {Kind::Hybrid, Kind::Streams}) {
    TinyModel model = TinyModel::without_values(tiny_spec(kind), in_blocks, 4);
    model.train_only(everything);
    const auto backend = make_reference_backend(DType::F32);
    Decoder decoder(model.spec(), model.weights(), *backend);
    const auto measure = [&](Index rows, Index length) {
      const Row row{std::vector<TokenId>(length + 1), std::vector<TokenId>(length + 1)};
      return decoder.measure(model.batch_of(std::vector(rows, row)), {});
    };
    for (const Index length : {1, 43, 129, 258}) {
      EXPECT_LE(measure(516 / length, length).saved, measure(1, 516).saved) << length;
      EXPECT_LE(measure(516 / length, length).scratch, measure(1, 516).scratch) << length;
    }
  }
}

}  // namespace
}  // namespace graft::testing
