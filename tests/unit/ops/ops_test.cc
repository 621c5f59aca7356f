// The operations themselves are tested through the decoder, in tests/unit/model.

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "ops/pass.h"

namespace graft {
namespace {

using Ids = std::vector<std::int32_t>;

TEST(Batch, ShiftsLabelsAndDropsTokensThatPredictNothing) {
  Batch batch;
  batch.add_labelled(Ids{10, 11, 12, 13, 14, 15}, Ids{10, kNoLabel, 12, 13, kNoLabel, kNoLabel});
  batch.add_labelled(Ids{20, 21}, Ids{20, kNoLabel});
  batch.add_labelled(Ids{30}, Ids{30});
  batch.add_labelled({}, {});
  batch.add_labelled(Ids{40, 41, 42}, Ids{kNoLabel, 41, 42});
  EXPECT_EQ(batch.tokens, (Ids{10, 11, 12, 40, 41}));
  EXPECT_EQ(batch.positions, (Ids{0, 1, 2, 0, 1}));
  EXPECT_EQ(batch.output_rows, (Ids{1, 2, 3, 4}));
  EXPECT_EQ(batch.labels, (Ids{12, 13, 41, 42}));
  EXPECT_EQ(batch.sequence_lengths, (std::vector<Index>{6, 3}));
  ASSERT_EQ(batch.spans.size(), 2);
  EXPECT_EQ(batch.spans[1].begin, 3);
  EXPECT_EQ(batch.spans[1].length, 2);
}

TEST(Batch, KeysDropoutByRowAndPosition) {
  const Ids tokens{1, 2, 3};
  Batch batch;
  for (const std::uint64_t key : {7, 8, 7}) batch.add_labelled(tokens, Ids{1, kNoLabel, 3}, key);
  const std::vector<std::uint64_t>& keys = batch.token_keys;
  EXPECT_NE(keys[0], keys[1]);
  EXPECT_NE(keys[0], keys[2]);
  EXPECT_EQ(keys[0], keys[4]);
  EXPECT_EQ(batch.output_keys, (std::vector{keys[1], keys[3], keys[5]}));
}

TEST(Batch, PlacesCachedTokensInTheirPages) {
  constexpr std::int32_t kPage = kPageTokens;
  const Ids pages{3, 1};
  Batch batch;
  Ids longer(kPage - 1);
  longer.insert(longer.end(), {6, 7});
  batch.add_cached(Ids{5, 9}, 0, 1, Indices(pages).last(1));
  batch.add_cached(longer, kPage - 1, 2, pages);
  EXPECT_EQ(batch.tokens, (Ids{5, 6, 7}));
  EXPECT_EQ(batch.sequence_lengths, (std::vector<Index>{2, kPage + 1}));
  EXPECT_EQ(batch.positions, (Ids{0, kPage - 1, kPage}));
  EXPECT_EQ(batch.cache_rows, (Ids{kPage, 4 * kPage - 1, kPage}));
  EXPECT_EQ(batch.output_rows, (Ids{2}));
}

TEST(Tape, RunsStepsNewestFirstAcrossItsPages) {
  const Batch batch;
  Arena arena;
  Tape tape;
  Pass pass(nullptr, DType::F32, batch, arena, arena, tape);
  for (int round = 0; round < 2; ++round) {
    tape.clear();
    const int* kept = tape.keep(round);
    Ids seen;
    for (int step = 0; step < 300; ++step) {
      std::array<int, 250> bulk{};
      bulk.fill(step);
      tape.record([bulk, &seen](Pass&) { seen.push_back(bulk.front() + bulk.back()); });
    }
    tape.unwind(100, pass);
    EXPECT_EQ(seen.size(), 200);
    tape.unwind(0, pass);
    ASSERT_EQ(seen.size(), 300);
    for (int i = 0; i < 300; ++i) EXPECT_EQ(seen[i], 2 * (299 - i));
    EXPECT_EQ(*kept, round);
  }
}

}  // namespace
}  // namespace graft
