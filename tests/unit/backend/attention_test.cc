#include <fmt/core.h>

#include <cmath>

#include "backend/trial.h"
#include "platform/arithmetic.h"

namespace graft::testing {
namespace {

struct Heads {
  Index count = 0;
  Index key_count = 0;
  Index size = 0;
  Index value_size = size;
};

struct AttentionCase {
  Heads heads;
  std::vector<Index> lengths;
  Index window = 0;
  /// The scores' standard deviation is a third of this.
  double sharpness = 4;
  float soft_cap = 0;
  Index chunk = 0;
  bool sinks = false;
  /// Rows at multiples of 16 bytes, which a GPU's tensor cores need.
  bool aligned = false;
};

std::string describe(const AttentionCase& c) {
  std::string text = fmt::format(
      "{} heads on {} of size {} and {}, window {}, sharpness {}, cap {}, chunk {}, sinks {}, "
      "lengths",
      c.heads.count, c.heads.key_count, c.heads.size, c.heads.value_size, c.window, c.sharpness,
      c.soft_cap, c.chunk, c.sinks);
  for (const Index length : c.lengths) text += fmt::format(" {}", length);
  return text;
}

class AttentionTrial {
 public:
  /// Queries, keys and values are columns of one matrix, as a fused projection leaves them.
  AttentionTrial(DType compute, const AttentionCase& c)
      : trace_(__FILE__, __LINE__, describe(c)),
        trial_(compute),
        sharpness_(c.sharpness),
        storage_{.gap = c.aligned ? 8 : 3} {
    Index tokens = 0;
    for (const Index length : c.lengths) {
      spans_.push_back({tokens, length});
      tokens += length;
    }
    const Index width = c.heads.count * c.heads.size;
    const Index key_width = c.heads.key_count * c.heads.size;
    const Index value_width = c.heads.key_count * c.heads.value_size;
    const Matrix fused = trial_.random(compute, tokens, width + key_width + value_width, storage_);
    op_ = {.q = fused.col_range(0, width),
           .k = fused.col_range(width, key_width),
           .v = fused.col_range(width + key_width, value_width),
           .spans = spans_,
           .head_size = c.heads.size,
           .scale = static_cast<float>(c.sharpness / std::sqrt(c.heads.size)),
           .window = c.window,
           .out = trial_.blank(compute, tokens, c.heads.count * c.heads.value_size, storage_),
           .lse = trial_.blank(DType::F32, tokens, c.heads.count),
           .soft_cap = c.soft_cap,
           .chunk = c.chunk,
           .sinks = c.sinks ? trial_.random_vector(c.heads.count) : Matrix{}};
    trial_.randomize(op_.sinks, -4, 4);
  }

  const Attention& op() const { return op_; }

  /// Moves keys and values to scattered pages, with NaN wherever no position is.
  void use_cache(const std::vector<Index>& pasts, bool narrow = false) {
    if (narrow) op_.k.type = DType::BF16;
    Index pages = 3;
    for (std::size_t i = 0; i < spans_.size(); ++i) {
      pages += ceil_div(pasts[i] + spans_[i].length, kPageTokens);
    }
    pages_ = trial_.distinct(pages, pages);
    op_.k = trial_.blank(op_.k.type, pages * kPageTokens, op_.k.cols, storage_);
    op_.v = trial_.blank(op_.k.type, pages * kPageTokens, op_.v.cols, {.gap = 0});
    if (!op_.sinks) op_.lse = {};
    Index used = 0;
    for (std::size_t i = 0; i < spans_.size(); ++i) {
      Span& span = spans_[i];
      span.past = pasts[i];
      span.pages = Indices(pages_).subspan(used, ceil_div(span.past + span.length, kPageTokens));
      used += std::ssize(span.pages);
      Index left = span.past + span.length;
      for (const Index page : span.pages) {
        trial_.randomize(op_.k.row_range(page * kPageTokens, std::min(left, kPageTokens)));
        trial_.randomize(op_.v.row_range(page * kPageTokens, std::min(left, kPageTokens)));
        left -= kPageTokens;
      }
    }
  }

  /// Gives each span's keys a past, without a KV cache.
  void add_pasts(const std::vector<Index>& pasts) {
    Index earlier = 0;
    for (std::size_t i = 0; i < spans_.size(); ++i) {
      spans_[i].past = pasts[i];
      spans_[i].earlier_pasts = std::exchange(earlier, earlier + pasts[i]);
    }
    op_.k = trial_.random(op_.k.type, op_.q.rows + earlier, op_.k.cols, storage_);
    op_.v = trial_.random(op_.v.type, op_.k.rows, op_.v.cols, storage_);
  }

  /// For one KV head.
  void read_values_from_keys() { op_.v = op_.k.col_range(0, op_.v.cols); }

  /// Opens each group of keys to each token by chance, unless it holds a position in [from, to).
  void select(Index group, double fraction, Index from = 0, Index to = 0) {
    Index longest = 0;
    for (const Span& span : spans_) longest = std::max(longest, span.past + span.length);
    const Index words = ceil_div(longest, 32 * group);
    const Matrix memory = trial_.blank(DType::F32, op_.q.rows, words, {.gap = 0});
    auto* bits = reinterpret_cast<std::uint32_t*>(memory.data);
    Random random(group);
    for (Index i = 0; i < 32 * memory.size(); ++i) {
      const Index first = i % (32 * words) * group;
      const bool barred = first < to && first + group > from;
      if (barred || random.uniform() >= fraction) bits[i / 32] &= ~(1U << (i % 32));
    }
    op_.selection = {bits, words, group};
  }

  void forward() {
    trial_.compare(op_, {{"out", op_.out, {prob_error()}},
                         {"lse", op_.lse, {f32_error()}},
                         {"remainder", op_.remainder, {prob_error()}}});
  }

  void forward_and_backward() {
    if (op_.q.type == DType::BF16) op_.remainder = like(op_.out);
    forward();
    const AttentionBackward back = backward();
    // A score's gradient is its probability times at most `sharpness`. A key gathers those of each
    // head in its group, whose errors are independent.
    const double gathered = 2 * std::sqrt(op_.q.cols / op_.k.cols) * prob_error();
    // A sink gathers a product with each token's stored output.
    const double over_tokens = std::sqrt(op_.q.rows * op_.value_size()) * prob_error() / 4;
    trial_.compare(back, {{"dq", back.dq, {sharpness_ * prob_error()}},
                          {"dk", back.dk, {sharpness_ * gathered / 2}},
                          {"dv", back.dv, {gathered}},
                          {"dsinks", back.dsinks, {over_tokens}}});
  }

  /// dq and dk depend on the values' differences alone, and so must their errors. Each backward
  /// pass starts from its own backend's output.
  void compare_gradients_near_one() {
    const double error = sharpness_ * put_values_near_one();
    const AttentionBackward back = backward();
    const auto both = [&](Backend& backend) {
      backend.run(op_);
      backend.run(back);
    };
    trial_.compare_runs(both, {{"out", op_.out, {prob_error()}},
                               {"lse", op_.lse, {f32_error()}},
                               {"remainder", op_.remainder, kAnyValue},
                               {"dq", back.dq, {error}},
                               {"dk", back.dk, {error * std::sqrt(op_.q.cols / op_.k.cols)}},
                               {"dv", back.dv, kAnyValue}});
  }

  void compare_whole_output_near_one() {
    const double error = put_values_near_one();
    const Matrix whole = trial_.blank(DType::F32, op_.out.rows, op_.out.cols);
    const auto add_up = [&](Backend& backend) {
      backend.run(op_);
      backend.run(Copy{op_.out, whole});
      backend.run(Copy{.from = op_.remainder, .to = whole, .accumulate = true});
    };
    trial_.compare_runs(add_up, {{"out", op_.out, {prob_error()}},
                                 {"lse", op_.lse, {f32_error()}},
                                 {"remainder", op_.remainder, kAnyValue},
                                 {"out and remainder", whole, {error}}});
  }

 private:
  /// Returns what takes the place of prob_error(): rounded weights now weigh only the spread.
  double put_values_near_one() {
    constexpr double kSpread = 1.0 / 32;
    op_.remainder = like(op_.out);
    trial_.randomize(op_.v, 1 - kSpread, 1 + kSpread);
    return kSpread * prob_error() + f32_error();
  }

  Matrix like(const Matrix& m) { return trial_.blank(m.type, m.rows, m.cols, storage_); }

  AttentionBackward backward() {
    const AttentionBackward back{
        op_,         like(op_.out), like(op_.q),
        like(op_.k), like(op_.v),   op_.sinks ? trial_.random_vector(op_.heads()) : Matrix{}};
    trial_.randomize(back.dout);
    return back;
  }

  /// A score's error, which is the relative error of its exponential, and that of summing those.
  double f32_error() const { return op_.scale * sum_of(op_.head_size).absolute + 32 * kRoundF32; }

  /// Probabilities enter a GEMM, so they are rounded to the compute type. Values are within 1.
  double prob_error() const { return f32_error() + (op_.q.type == DType::BF16 ? kRoundBf16 : 0); }

  ::testing::ScopedTrace trace_;
  Trial trial_;
  double sharpness_;
  Storage storage_;
  std::vector<Span> spans_;
  std::vector<std::int32_t> pages_;
  Attention op_;
};

TEST_P(BackendTest, AttentionAroundTheEdgesOfTiles) {
  for (const Index length : {1, 2, 5, 6, 7, 15, 16, 17, 33, 47, 49, 63, 64, 65, 129, 257, 520}) {
    AttentionTrial(compute(), {{length > 200 ? 1 : 2, 1, 24}, {length}}).forward_and_backward();
  }
}

TEST_P(BackendTest, AttentionWithGroupedHeadsOfAnySize) {
  for (const Heads heads : {Heads{1, 1, 2},
                            {6, 2, 6},
                            {3, 3, 24},
                            {7, 1, 18},
                            {9, 3, 64},
                            {2, 1, 80},
                            {4, 2, 128},
                            {2, 1, 256},
                            {2, 1, 512}}) {
    AttentionTrial(compute(), {heads, {3, 70, 1, 18}}).forward_and_backward();
  }
}

TEST_P(BackendTest, AttentionWithHeadsOfAnOddSize) {
  for (const Heads heads : {Heads{2, 1, 1}, {4, 2, 7}, {1, 1, 65}}) {
    AttentionTrial(compute(), {heads, {3, 70}}).forward_and_backward();
  }
  AttentionTrial cached(compute(), {{4, 2, 7}, {1, 5}});
  cached.use_cache({64, 61});
  cached.forward();
}

TEST_P(BackendTest, AttentionWithinAWindow) {
  for (const Index window : {1, 2, 7, 16, 63, 64, 65, 130, 1000}) {
    AttentionTrial(compute(), {{4, 2, 10}, {9, 201}, window}).forward_and_backward();
  }
}

// Few threads take several blocks of queries at a time, and many threads one.
TEST_P(BackendTest, AttentionOfBlocksThatSeeDifferentPages) {
  for (const AttentionCase& c :
       {AttentionCase{.heads = {4, 2, 6}, .lengths = {530, 40}},
        {.heads = {4, 2, 7}, .lengths = {9, 1, 530}, .window = 70},
        {.heads = {8, 2, 6}, .lengths = {270}, .soft_cap = 2, .chunk = 100}}) {
    AttentionTrial whole(compute(), c);
    if (c.window + c.chunk == 0) whole.select(16, 0.1);
    whole.forward_and_backward();
    AttentionTrial cached(compute(), c);
    cached.use_cache({37, 200, 5}, c.window > 0);
    cached.forward();
  }
}

TEST_P(BackendTest, AttentionOfSeveralBlocksToPartsOfALongPast) {
  AttentionTrial cached(compute(), {.heads = {64, 1, 128}, .lengths = {16}, .window = 1030});
  cached.use_cache({1080});
  cached.forward();
}

TEST_P(BackendTest, AttentionWithASoftCap) {
  for (const float cap : {0.05F, 1.5F, 50.0F}) {
    for (const Index window : {0, 7}) {
      const AttentionCase capped{{4, 2, 10}, {1, 9, 140}, window, 4, cap};
      AttentionTrial(compute(), capped).forward_and_backward();
      AttentionTrial cached(compute(), capped);
      cached.use_cache({70, 60, 0});
      cached.forward();
    }
  }
}

TEST_P(BackendTest, AttentionWithValuesOfAnotherSize) {
  for (const Heads heads :
       {Heads{2, 2, 6, 1}, {4, 2, 10, 7}, {3, 1, 7, 18}, {2, 2, 192, 128}, {2, 1, 48, 70}}) {
    AttentionTrial(compute(), {heads, {3, 70}}).forward_and_backward();
    AttentionTrial cached(compute(), {heads, {1, 5}});
    cached.use_cache({64, 61});
    cached.forward();
  }
  AttentionTrial(compute(), {{2, 2, 10, 6}, {520}}).forward_and_backward();
}

TEST_P(BackendTest, AttentionWithinChunks) {
  for (const Index chunk : {1, 2, 7, 63, 64, 65, 130, 1000}) {
    for (const Index window : {0, 20}) {
      const AttentionCase c{
          .heads = {4, 2, 10}, .lengths = {9, 1, 150}, .window = window, .chunk = chunk};
      AttentionTrial(compute(), c).forward_and_backward();
      AttentionTrial cached(compute(), c);
      cached.use_cache({60, 130, 5});
      cached.forward();
    }
  }
}

TEST_P(BackendTest, AttentionWithSinks) {
  for (const Index window : {0, 7}) {
    const AttentionCase c{
        .heads = {6, 2, 10, 12}, .lengths = {1, 9, 140}, .window = window, .sinks = true};
    AttentionTrial(compute(), c).forward_and_backward();
    AttentionTrial cached(compute(), c);
    cached.use_cache({70, 60, 0});
    cached.forward();
  }
  AttentionTrial(compute(), {.heads = {2, 1, 8}, .lengths = {520}, .sinks = true})
      .forward_and_backward();
}

TEST_P(BackendTest, AttentionWithExtremeSinks) {
  for (const float sink : {-kInfinity, -200.0F, 200.0F, kNan}) {
    AttentionTrial trial(compute(), {.heads = {2, 1, 8}, .lengths = {70}, .sinks = true});
    set(trial.op().sinks, 0, 1, sink);
    trial.forward_and_backward();
  }
}

// With few groups open, some queries see nothing at all.
TEST_P(BackendTest, AttentionToSelectedKeys) {
  for (const Index group : {1, 3, 4, 64, 100}) {
    for (const double fraction : {0.03, 0.6}) {
      SCOPED_TRACE(fmt::format("group {}, fraction {}", group, fraction));
      const AttentionCase c{.heads = {6, 2, 10},
                            .lengths = {9, 1, 140},
                            .window = group == 3 ? 70 : 0,
                            .sinks = group == 4};
      AttentionTrial whole(compute(), c);
      whole.select(group, fraction);
      whole.forward_and_backward();
      AttentionTrial cached(compute(), c);
      cached.use_cache({60, 300, 5});
      cached.select(group, fraction);
      cached.forward();
    }
  }
}

// A value that was read would leave its NaN in the output, even with a weight of zero.
TEST_P(BackendTest, AttentionSkipsPagesThatNoQuerySees) {
  for (const bool by_chunk : {false, true}) {
    AttentionTrial trial(compute(),
                         {.heads = {4, 2, 10}, .lengths = {40}, .chunk = by_chunk ? 140 : 0});
    trial.use_cache({150});
    if (!by_chunk) trial.select(4, 0.5, 64, 128);
    set(trial.op().v, trial.op().spans[0].pages[1] * kPageTokens + 30, 0, kNan);
    trial.forward();
  }
}

// Enough work for the pages of one token's past to be shared among the threads.
TEST_P(BackendTest, AttentionOfManyHeadsToOneLongPast) {
  for (const bool sparse : {false, true}) {
    AttentionTrial trial(compute(),
                         {.heads = {70, 1, 200, 168}, .lengths = {1, 1, 2, 0}, .sinks = sparse});
    trial.use_cache({1100, 30, 767, 9});
    trial.read_values_from_keys();
    if (sparse) trial.select(4, 0.2, 0, 400);
    trial.forward();
  }
}

TEST_P(BackendTest, AttentionWithMorePartialSumsThanFitAtOnce) {
  AttentionTrial trial(compute(), {{64, 1, 2, 2050}, std::vector<Index>(10, 1)});
  trial.use_cache({128, 129, 130, 131, 132, 133, 134, 135, 3, 140});
  trial.forward();
}

TEST_P(BackendTest, AttentionToAPastWithoutACache) {
  for (const bool aligned : {false, true}) {
    for (const auto& [window, chunk] : {std::pair{0, 0}, {9, 0}, {0, 70}}) {
      AttentionTrial trial(compute(), {.heads = {4, 2, 16},
                                       .lengths = {40, 1, 3, 70},
                                       .window = window,
                                       .chunk = chunk,
                                       .sinks = true,
                                       .aligned = aligned});
      trial.add_pasts({0, 200, 63, 100});
      trial.forward_and_backward();
    }
  }
}

// With the long past, a GPU shares a query's keys out among several blocks.
TEST_P(BackendTest, AttentionGradientsIgnoreAnOffsetOfTheValues) {
  for (const bool aligned : {false, true}) {
    for (const Index past : {0, 600}) {
      AttentionTrial trial(compute(),
                           {.heads = {4, 2, 16}, .lengths = {70, 1}, .aligned = aligned});
      trial.add_pasts({0, past});
      trial.compare_gradients_near_one();
    }
  }
}

TEST_P(BackendTest, AttentionsRemainderCompletesItsOutput) {
  for (const Heads heads : {Heads{2, 1, 7}, {2, 1, 16}, {2, 1, 16, 128}, {2, 1, 16, 256}}) {
    for (const Index past : {0, 600}) {
      AttentionTrial trial(compute(),
                           {.heads = heads, .lengths = {9, 1}, .sinks = true, .aligned = true});
      trial.add_pasts({0, past});
      trial.compare_whole_output_near_one();
    }
  }
}

TEST_P(BackendTest, AttentionWithEmptySpans) {
  AttentionTrial(compute(), {{2, 1, 8}, {}}).forward_and_backward();
  AttentionTrial(compute(), {{2, 1, 8}, {0, 5, 0, 3}}).forward_and_backward();
}

TEST_P(BackendTest, AttentionReadsAPagedCache) {
  for (const Heads heads : {Heads{2, 2, 6}, {6, 2, 64}, {7, 1, 80}}) {
    for (const Index window : {0, 5, 70}) {
      AttentionTrial decoding(compute(), {heads, {1, 1, 1, 1, 1, 1}, window});
      decoding.use_cache({0, 1, 63, 64, 127, 600});
      decoding.forward();
      AttentionTrial mixed(compute(), {heads, {2, 66, 1, 4, 19}, window});
      mixed.use_cache({63, 0, 17, 190, 121});
      mixed.forward();
    }
  }
}

TEST_P(BackendTest, AttentionReadsACacheInBf16) {
  for (const Heads heads : {Heads{3, 1, 7}, {8, 2, 64, 40}, {9, 1, 16}}) {
    AttentionTrial trial(compute(), {heads, {1, 66, 1, 3}});
    trial.use_cache({130, 17, 0, 190}, true);
    trial.forward();
  }
}

TEST_P(BackendTest, AttentionOfSingleTokensTakesEveryOption) {
  for (const Index chunk : {0, 150}) {
    for (const double fraction : {1.0, 0.3, 0.0}) {
      AttentionTrial trial(compute(), {.heads = {6, 2, 20, 33},
                                       .lengths = {1, 1, 1},
                                       .soft_cap = 1.5F,
                                       .chunk = chunk,
                                       .sinks = fraction < 1});
      trial.use_cache({2200, 149, 300});
      if (fraction < 1) trial.select(4, fraction, 64, 140);
      trial.forward();
    }
  }
}

TEST_P(BackendTest, AttentionSurvivesScoresWhoseExponentialsOverflow) {
  const AttentionCase sharp{{4, 2, 16}, {150, 1}, 0, 600};
  AttentionTrial(compute(), sharp).forward_and_backward();
  AttentionTrial cached(compute(), sharp);
  cached.use_cache({10, 200});
  cached.forward();
}

TEST_P(BackendTest, AlignedAttentionOfEveryWidth) {
  for (const Heads heads :
       {Heads{1, 1, 8}, {6, 2, 64}, {2, 2, 80, 24}, {3, 1, 128}, {2, 2, 192, 128}, {2, 1, 256}}) {
    const AttentionCase c{.heads = heads, .lengths = {1, 65, 0, 17, 130}, .aligned = true};
    AttentionTrial(compute(), c).forward_and_backward();
    AttentionTrial cached(compute(), c);
    cached.use_cache({200, 63, 5, 0, 30});
    cached.forward();
  }
}

TEST_P(BackendTest, AlignedAttentionTakesEveryOption) {
  const AttentionCase cases[] = {{.window = 1},      {.window = 70},
                                 {.sharpness = 600}, {.soft_cap = 1.5F},
                                 {.chunk = 50},      {.window = 20, .chunk = 130, .sinks = true}};
  for (AttentionCase c : cases) {
    for (const double fraction : {1.0, 0.1}) {
      c.heads = {4, 2, 16};
      c.lengths = {9, 1, 200};
      c.aligned = true;
      AttentionTrial whole(compute(), c);
      AttentionTrial cached(compute(), c);
      cached.use_cache({60, 300, 5});
      if (fraction < 1) whole.select(4, fraction, 64, 128);
      if (fraction < 1) cached.select(4, fraction, 64, 128);
      whole.forward_and_backward();
      cached.forward();
    }
  }
}

// A GPU deals the pages of a few long pasts out to several blocks.
TEST_P(BackendTest, AlignedAttentionOfSingleTokensToLongPasts) {
  for (const Index window : {0, 100, 700}) {
    AttentionTrial trial(compute(), {.heads = {8, 2, 32},
                                     .lengths = {1, 1, 2},
                                     .window = window,
                                     .sinks = window > 0,
                                     .aligned = true});
    trial.use_cache({2200, 0, 1023});
    trial.forward();
  }
}

TEST_P(BackendTest, AttentionKeepsNanVisibleAndWithinItsSpan) {
  for (Matrix Attention::*input : {&Attention::q, &Attention::k, &Attention::v}) {
    for (const Index length : {1, 70}) {
      for (const float cap : {0.0F, 1.5F}) {
        for (const bool aligned : {false, true}) {
          AttentionTrial trial(compute(),
                               {{4, 2, 16}, {5, length, 9}, 0, 4, cap, 0, false, aligned});
          set(trial.op().*input, 5, 3, kNan);
          trial.forward();
        }
      }
    }
  }
}

TEST_P(BackendTest, RopeTableAtFarPositions) {
  const std::vector<std::int32_t> positions{0, 1, 2, 511, 0, 8191, 131071, 1000003};
  for (const Index pairs : {1, 3, 32, 41}) {
    std::vector<float> frequencies(pairs);
    for (Index i = 0; i < pairs; ++i) frequencies[i] = std::pow(1e4F, -1.0F * i / pairs);
    Trial trial(compute());
    const RopeTable op{positions, frequencies, trial.blank(DType::F32, 8, 2 * pairs)};
    trial.compare(op, {{"table", op.table, {2 * kRoundF32}}});
  }
}

TEST_P(BackendTest, RopeOnWholeAndPartHeads) {
  for (const auto& [head_size, rotated] :
       {std::array<Index, 2>{2, 2}, {6, 6}, {24, 10}, {64, 64}, {80, 66}, {128, 128}, {530, 522}}) {
    for (const Index tokens : {1, 131}) {
      SCOPED_TRACE(fmt::format("{} tokens, {} of {} columns", tokens, rotated, head_size));
      Trial trial(compute());
      Rope op{trial.random(compute(), tokens, 3 * head_size),
              trial.random(DType::F32, tokens, rotated), head_size};
      for (const bool interleaved : {false, true}) {
        for (const bool inverse : {false, true}) {
          op.interleaved = interleaved;
          op.inverse = inverse;
          op.first_col = inverse == interleaved ? 0 : head_size - rotated;
          op.magnitude = tokens == 1 ? 1 : 0.8F;
          trial.randomize(op.x);
          trial.compare(op, {{interleaved ? "interleaved" : "halves", op.x, sum_of(2)}});
        }
      }
    }
  }
}

}  // namespace
}  // namespace graft::testing
