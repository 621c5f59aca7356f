#include "backend/recurrence.h"

#include <fmt/format.h>

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/finite_differences.h"
#include "backend/reference/reference_backend.h"
#include "backend/trial.h"
#include "platform/error.h"

namespace graft::testing {
namespace {

constexpr DType kF32 = DType::F32;
using Lengths = std::vector<Index>;

std::vector<Span> spans_of(const Lengths& lengths) {
  std::vector<Span> spans;
  Index tokens = 0;
  for (const Index length : lengths) {
    spans.push_back({tokens, length});
    tokens += length;
  }
  return spans;
}

Index tokens_of(const std::vector<Span>& spans) { return spans.back().begin + spans.back().length; }

/// States in no order, with NaN in those that have no past and in one that no span has.
Matrix scattered_states(Trial& trial, std::vector<Span>& spans, Index width) {
  const Index count = std::ssize(spans);
  const Matrix states = trial.blank(kF32, count + 1, width);
  const std::vector<std::int32_t> rows = trial.distinct(count, count + 1);
  for (Index i = 0; i < count; ++i) {
    spans[i].state_row = rows[i];
    spans[i].past = i % 3 == 1 ? 0 : i + 1;
    if (spans[i].past > 0) trial.randomize(states.row_range(rows[i], 1));
  }
  return states;
}

struct ConvolutionTrial {
  ConvolutionTrial(DType compute, const Lengths& lengths, Index channels, Index taps,
                   Index dilation, Nonlinearity function = Nonlinearity::Silu)
      : trace(__FILE__, __LINE__,
              fmt::format("{} channels, {} taps {} apart, lengths {}", channels, taps, dilation,
                          fmt::join(lengths, " "))),
        trial(compute),
        spans(spans_of(lengths)) {
    const Index tokens = tokens_of(spans);
    op = {trial.random(compute, tokens, channels),
          trial.random(kF32, channels, taps),
          spans,
          dilation,
          function,
          trial.blank(compute, tokens, channels)};
    back = {op, trial.random(compute, tokens, channels), trial.blank(compute, tokens, channels),
            trial.random(kF32, channels, taps)};
  }

  ::testing::ScopedTrace trace;
  Trial trial;
  std::vector<Span> spans;
  Convolution op;
  ConvolutionBackward back;
};

struct Heads {
  Index keys = 1;
  Index values = 1;
  Index key_size = 0;
  Index value_size = 0;
  bool tiled = false;
};

struct DeltaTrial {
  DeltaTrial(DType compute, const Lengths& lengths, const Heads& heads)
      : trace(__FILE__, __LINE__,
              fmt::format("{} heads of {} on {} of {}, lengths {}", heads.values, heads.value_size,
                          heads.keys, heads.key_size, fmt::join(lengths, " "))),
        trial(compute),
        spans(spans_of(lengths)) {
    const Index tokens = tokens_of(spans);
    const Index keys = heads.keys * heads.key_size;
    const Index values = heads.values * heads.value_size;
    const auto random = [&](Index cols) { return trial.random(compute, tokens, cols); };
    const auto blank = [&](Index cols) { return trial.blank(compute, tokens, cols); };
    op = {
        .q = random(keys),
        .k = random(keys),
        .v = random(values),
        .strength = random(heads.values),
        .decay = random(heads.values),
        .decay_log = trial.random_vector(heads.values),
        .decay_bias = trial.random_vector(heads.values),
        .spans = spans,
        .key_size = heads.key_size,
        .tiled_heads = heads.tiled,
        .out = blank(values),
        .snapshots = trial.blank(kF32, DeltaRule::snapshot_count(tokens), heads.key_size * values)};
    // The first head remembers across several chunks, and the last across a few tokens.
    for (Index head = 0; head < heads.values; ++head) {
      set(op.decay_log, 0, head, -5 + 4.5F * head / std::max<Index>(heads.values - 1, 1));
    }
    back = {op,
            random(values),
            blank(keys),
            blank(keys),
            blank(values),
            blank(heads.values),
            blank(heads.values),
            trial.random_vector(heads.values),
            trial.random_vector(heads.values)};
  }

  /// Values and memories are about 1, and each lies behind a chunk's worth of roundings. A head's
  /// gradients sum over its columns, and its parameters' over the tokens too.
  void compare() {
    const Tolerance value = sum_of(16);
    const Tolerance gradient = sum_of(32 + op.value_size());
    const Tolerance parameter{gradient.absolute * std::sqrt(op.q.rows)};
    trial.compare(
        op,
        {{"out", op.out, value}, {"snapshots", op.snapshots, value}, {"memory", op.memory, value}});
    if (op.memory) return;
    trial.compare(back, {{"dq", back.dq, gradient},
                         {"dk", back.dk, gradient},
                         {"dv", back.dv, value},
                         {"dstrength", back.dstrength, gradient},
                         {"ddecay", back.ddecay, gradient},
                         {"ddecay_log", back.ddecay_log, parameter},
                         {"ddecay_bias", back.ddecay_bias, parameter}});
  }

  ::testing::ScopedTrace trace;
  Trial trial;
  std::vector<Span> spans;
  DeltaRule op;
  DeltaRuleBackward back;
};

TEST_P(BackendTest, Convolution) {
  const auto compare = [](ConvolutionTrial&& c) {
    const Tolerance taps = sum_of(2 * c.op.taps());
    c.trial.compare(c.op, {{"y", c.op.y, taps}});
    const Output dx{"dx", c.back.dx, taps};
    const Output dweight{"dweight", c.back.dweight, sum_of(c.op.x.rows + c.op.taps())};
    c.trial.compare(c.back, {dx, dweight});
    c.trial.compare(ConvolutionBackward{c.op, c.back.dy, c.back.dx}, {dx});
    c.trial.compare(ConvolutionBackward{c.op, c.back.dy, {}, c.back.dweight}, {dweight});
    c.op.past_inputs = scattered_states(c.trial, c.spans, c.op.history() * c.op.x.cols);
    c.trial.compare(c.op, {{"y", c.op.y, taps}, {"past_inputs", c.op.past_inputs}});
  };
  compare({compute(), {1}, 1, 1, 1});
  compare({compute(), {5, 1, 2, 9}, 7, 4, 1});
  compare({compute(), {3, 2, 20, 6, 7}, 37, 3, 3, Nonlinearity::GeluTanh});
  compare({compute(), {30, 11}, 1043, 4, 1});
  // With their gaps, these rows all begin at multiples of 16 bytes.
  compare({compute(), {61, 2, 14}, 21, 4, 2});
}

TEST_P(BackendTest, DeltaRule) {
  DeltaTrial(compute(), {1}, {1, 1, 3, 2}).compare();
  DeltaTrial(compute(), {5, 1, 2, 31, 32, 33}, {2, 4, 7, 5}).compare();
  DeltaTrial(compute(), {129, 3, 257, 128}, {2, 6, 19, 11, true}).compare();
  DeltaTrial(compute(), {70}, {1, 2, 70, 147}).compare();
  DeltaTrial(compute(), {140}, {1, 2, 128, 128}).compare();
  DeltaTrial(compute(), {35}, {1, 1, 256, 17}).compare();
}

// Two snapshots, after a span that shifts them.
TEST_P(BackendTest, DeltaRuleOnSeveralHeadsOf128) {
  DeltaTrial(compute(), {3, 270}, {2, 2, 128, 128}).compare();
}

TEST_P(BackendTest, DeltaRuleWithACache) {
  const auto compare = [](const Lengths& lengths, const Heads& heads) {
    DeltaTrial c(compute(), lengths, heads);
    c.op.snapshots = {};
    c.op.memory = scattered_states(c.trial, c.spans, heads.key_size * c.op.v.cols);
    c.compare();
  };
  for (const Heads& heads : {Heads{2, 4, 7, 5, true}, Heads{1, 2, 33, 147}}) {
    compare({1, 1, 4, 2}, heads);
    compare({1, 1, 2, 70, 40, 1}, heads);
  }
  compare({2, 1}, {1, 1, 130, 3});
  compare({37, 1}, {1, 1, 128, 128});
}

/// In bf16 also a head of the size for which a GPU has kernels that split factors into fewer parts.
std::vector<Heads> hard_heads(DType compute, Index count) {
  std::vector<Heads> heads{{1, count, 16, 9}};
  if (compute == DType::BF16) heads.push_back({1, 1, 128, 128});
  return heads;
}

TEST_P(BackendTest, DeltaRuleWithStrongDecays) {
  for (const Heads& heads : hard_heads(compute(), 4)) {
    DeltaTrial always(compute(), {150}, heads);
    always.trial.randomize(always.op.decay_log, 1, 6);
    always.compare();
  }

  // A token that erases all does not blur the slow decays after it.
  for (const Heads& heads : hard_heads(compute(), 2)) {
    DeltaTrial seldom(compute(), {150}, heads);
    for (Index row = 1; row < 150; row += 37)
      seldom.trial.randomize(seldom.op.decay.row_range(row, 1), 1e6, 1e7);
    seldom.compare();
  }
}

TEST_P(BackendTest, DeltaRuleWithOneKeyAtFullStrength) {
  for (const Heads& heads : hard_heads(compute(), 2)) {
    DeltaTrial c(compute(), {150}, heads);
    for (Index row = 1; row < 150; ++row) {
      c.trial.run(Copy{c.op.k.row_range(0, 1), c.op.k.row_range(row, 1)});
    }
    c.trial.randomize(c.op.strength, 5, 30);
    c.trial.randomize(c.op.decay, -30, -5);
    c.compare();
  }
}

TEST_P(BackendTest, DeltaRuleWithZeroKeysAndQueries) {
  DeltaTrial c(compute(), {40}, {1, 1, 8, 8});
  c.trial.randomize(c.op.k.row_range(3, 2), 0, 0);
  c.trial.randomize(c.op.q.row_range(4, 2), 0, 0);
  c.trial.compare(c.op, {{"out", c.op.out, sum_of(16)}});
}

void expect_near(const Matrix& actual, const Matrix& expected, double tolerance) {
  for (Index row = 0; row < actual.rows; ++row) {
    for (Index col = 0; col < actual.cols; ++col) {
      ASSERT_NEAR(get(actual, row, col), get(expected, row, col), tolerance) << row << ", " << col;
    }
  }
}

TEST(Recurrence, ACacheContinuesAtAnyCut) {
  constexpr Index kTokens = 67;
  ConvolutionTrial convolution(kF32, {kTokens}, 5, 3, 2);
  DeltaTrial delta(kF32, {kTokens}, {1, 2, 6, 5});
  Trial& trial = delta.trial;
  trial.run(convolution.op);
  trial.run(delta.op);
  const Matrix y = trial.blank(kF32, kTokens, 5);
  const Matrix out = trial.blank(kF32, kTokens, 10);
  const Matrix past_inputs = trial.blank(kF32, 1, 20);
  const Matrix memory = trial.blank(kF32, 1, 60);
  const auto run_piece = [&](Backend& backend, Index first, Index count) {
    const Span span{.length = count, .past = first};
    Convolution taps = convolution.op;
    DeltaRule rule = delta.op;
    taps.y = y;
    taps.past_inputs = past_inputs;
    rule.out = out;
    rule.memory = memory;
    rule.snapshots = {};
    taps.spans = rule.spans = {&span, 1};
    for (Matrix* m :
         {&taps.x, &taps.y, &rule.q, &rule.k, &rule.v, &rule.strength, &rule.decay, &rule.out}) {
      *m = m->row_range(first, count);
    }
    backend.run(taps);
    backend.run(rule);
  };
  for (const auto& backend :
       {make_reference_backend(kF32), make_cpu_backend(kF32, supported_isas().back(), 1)}) {
    for (Index cut = 1; cut + 1 < kTokens && !HasFailure(); ++cut) {
      SCOPED_TRACE(fmt::format("{}, cut at {}", backend->description(), cut));
      run_piece(*backend, 0, cut);
      run_piece(*backend, cut, 1);
      run_piece(*backend, cut + 1, kTokens - cut - 1);
      expect_near(y, convolution.op.y, sum_of(6).absolute);
      expect_near(out, delta.op.out, sum_of(16).absolute);
    }
  }
}

TEST(Recurrence, GradientOfAConvolution) {
  ConvolutionTrial c(kF32, {7, 1, 3}, 3, 3, 2);
  c.trial.run(Fill{c.back.dweight});
  c.trial.run(c.back);
  expect_gradient([&] { c.trial.run(c.op); }, c.op.y, c.back.dy, c.op.x, c.back.dx);
  expect_gradient([&] { c.trial.run(c.op); }, c.op.y, c.back.dy, c.op.weight, c.back.dweight);
}

TEST(Recurrence, GradientOfTheDeltaRule) {
  for (const bool tiled : {false, true}) {
    DeltaTrial c(kF32, {6, 1, 3}, {2, 4, 5, 3, tiled});
    const auto& [op, dout, dq, dk, dv, dstrength, ddecay, ddecay_log, ddecay_bias] = c.back;
    c.trial.randomize(op.decay_log);
    c.trial.run(Fill{ddecay_log});
    c.trial.run(Fill{ddecay_bias});
    c.trial.run(c.back);
    expect_gradient([&] { c.trial.run(c.op); }, op.out, dout, op.q, dq);
    expect_gradient([&] { c.trial.run(c.op); }, op.out, dout, op.k, dk);
    expect_gradient([&] { c.trial.run(c.op); }, op.out, dout, op.v, dv);
    expect_gradient([&] { c.trial.run(c.op); }, op.out, dout, op.strength, dstrength);
    expect_gradient([&] { c.trial.run(c.op); }, op.out, dout, op.decay, ddecay);
    expect_gradient([&] { c.trial.run(c.op); }, op.out, dout, op.decay_log, ddecay_log);
    expect_gradient([&] { c.trial.run(c.op); }, op.out, dout, op.decay_bias, ddecay_bias);
  }
}

TEST(Recurrence, RefusesSpansThatDoNotFitTheirCache) {
  ConvolutionTrial c(kF32, {2, 3}, 3, 2, 1);
  c.spans[1].past = 4;
  EXPECT_THROW(check(c.op, kF32), Error) << "a past without a cache";
  c.op.past_inputs = c.trial.blank(kF32, 2, 3);
  EXPECT_THROW(check(c.op, kF32), Error) << "one state for two spans";
  c.spans[1].state_row = 2;
  EXPECT_THROW(check(c.op, kF32), Error) << "a state beyond the cache";
  c.spans[1].state_row = 1;
  EXPECT_NO_THROW(check(c.op, kF32));
}

}  // namespace
}  // namespace graft::testing
