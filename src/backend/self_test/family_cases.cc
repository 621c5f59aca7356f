// The operations that only some models need.

#include "backend/delta_layout.h"
#include "backend/self_test/bench.h"

namespace graft::self_test {
namespace {

Route routed(Bench& bench, const RoutingRule& rule, Index tokens) {
  const Route op{.rule = rule,
                 .logits = bench.f32(tokens, rule.experts, 3),
                 .expert_scales = bench.f32(1, rule.experts),
                 .choices = bench.integers(tokens * rule.chosen),
                 .weights = bench.f32(tokens, rule.chosen)};
  bench.run(op);
  return op;
}

void routing(Bench& bench) {
  const Index tokens = bench.scaled(5);
  for (const RoutingRule& rule : {RoutingRule{.experts = 40, .chosen = 4, .renormalize = true},
                                  RoutingRule{12, 3, RoutingRule::Scores::Sigmoid, 4, 2}}) {
    const Route op = routed(bench, rule, tokens);
    const Matrix dlogits = bench.like(op.logits);
    bench.run(RouteBackward{op, bench.like(op.weights), dlogits, bench.like(op.expert_scales)});
    const std::span<const Span> spans = bench.spans({2, tokens - 2});
    const Matrix counts = bench.f32(2, rule.experts);
    bench.run(TallyBalance{op.logits, rule.chosen, spans, counts, bench.like(counts)});
    bench.run(BalanceGradient{op.logits, spans, counts, 2, dlogits});
  }
}

ExpertRows dispatched(Bench& bench, const Route& route) {
  const Index count = std::ssize(route.choices);
  const ExpertRows rows{bench.integers(route.rule.experts + 1), bench.integers(count),
                        bench.f32(count, 1), bench.integers(count)};
  bench.run(Dispatch{route.choices, route.weights, rows});
  return rows;
}

void experts_of(Bench& bench, Index tokens, Index rank) {
  constexpr Index kExperts = 3;
  constexpr Index kHidden = 24;
  constexpr Index kWidth = 16;
  const Route route = routed(bench, {kExperts, 2}, tokens);
  const Index count = 2 * tokens;
  const ExpertRows rows = dispatched(bench, route);

  const auto trained = [&](Index height, Index width) {
    return Parameter{bench.f32(height, width, 0.4), bench.f32(height, width)};
  };
  std::array<std::vector<Parameter>, 2> parts;
  const auto layer = [&](std::vector<Parameter>& own, Index in, Index out) {
    for (Index expert = 0; expert < kExperts; ++expert) own.push_back(trained(out, in));
    return ExpertLayer{
        own,  trained(kExperts, out),   trained(kExperts * rank, in), trained(kExperts * out, rank),
        0.5F, bench.values(count, rank)};
  };
  const Experts op{.x = bench.values(tokens, kHidden),
                   .rows = rows,
                   .gate_up = layer(parts[0], kHidden, 2 * kWidth),
                   .down = layer(parts[1], kWidth, kHidden),
                   .wide = bench.values(count, 2 * kWidth),
                   .out = bench.values(count, kHidden)};
  bench.run(op);
  const Matrix dy = bench.f32(tokens, kHidden);
  bench.run(Combine{op.out, rows.places, route.weights, bench.like(dy), true});
  for (const auto strategy :
       {MoeCombineGradientStrategy::Serial, MoeCombineGradientStrategy::Plane}) {
    bench.run(CombineGradient{strategy, dy, op.out, rows.places, bench.like(route.weights)});
  }
  bench.run(ExpertsBackward{op, dy, bench.like(op.out)});
}

void frozen_experts(Bench& bench, Index tokens, Index hidden, Index width) {
  const Matrix x = bench.values(tokens, hidden);
  const auto parts = [&](DType type, Index out, Index in) {
    return std::array{Parameter{bench.weight(type, out, in)},
                      Parameter{bench.weight(type, out, in)}};
  };
  const std::array gate_up = parts(DType::FP4, 2 * width, x.cols);
  const std::array down = parts(DType::BF16, x.cols, width);
  bench.run(Experts{.x = x,
                    .rows = dispatched(bench, routed(bench, {2, 1}, x.rows)),
                    .gate_up = {gate_up},
                    .down = {down},
                    .out = bench.like(x)});
}

void experts(Bench& bench) {
  experts_of(bench, 1, 4);
  experts_of(bench, bench.scaled(bench.scaled(9)), 8);
  // A decode step, and prefills with aligned rows and with ragged ones.
  frozen_experts(bench, 3, bench.scaled(32), 32);
  for (const Index width : {8, 5}) frozen_experts(bench, 20, bench.scaled(32), width);
}

void convolution(Bench& bench) {
  const Matrix x = bench.values(bench.scaled(9), 20);
  Convolution op{x, bench.f32(x.cols, 4), bench.spans({2, x.rows - 2}),
                 1, Nonlinearity::Silu,   bench.like(x)};
  bench.run(op);
  bench.run(ConvolutionBackward{op, bench.like(x), bench.like(x), bench.like(op.weight)});
  op.spans = bench.spans({2, x.rows - 2}, {5, 0});
  op.y = bench.like(x);
  op.past_inputs = bench.f32(2, op.history() * x.cols);
  bench.run(op);
}

void delta_rule_of(Bench& bench, Index heads, Index size, Index tokens) {
  const auto values = [&](Index cols) { return bench.values(tokens, cols); };
  DeltaRule op{
      values(size),        values(size),        values(heads * size),  values(heads), values(heads),
      bench.f32(1, heads), bench.f32(1, heads), bench.spans({tokens}), size,          false,
      values(heads * size)};
  op.snapshots = bench.f32(DeltaRule::snapshot_count(tokens), heads * size * size);
  bench.run(op);
  bench.run(DeltaRuleBackward{op, bench.like(op.out), bench.like(op.q), bench.like(op.k),
                              bench.like(op.v), values(heads), values(heads), bench.f32(1, heads),
                              bench.f32(1, heads)});
  op.spans = bench.spans({3, tokens - 3}, {7, 0});
  op.out = bench.like(op.out);
  op.snapshots = {};
  op.memory = bench.f32(2, heads * size * size);
  bench.run(op);
}

void delta_rule(Bench& bench) {
  delta_rule_of(bench, 2, bench.scaled(6), bench.scaled(30));
  // With the KV cache this is a decode step, unless it is scaled.
  delta_rule_of(bench, 1, DeltaLayout::kTunedSize, 4 + 2 * bench.scaled(bench.scaled(1)));
  // A decoding step with wider heads has a kernel of its own.
  delta_rule_of(bench, 1, DeltaLayout::kTunedSize + 2, 4);
}

void selection(Bench& bench) {
  constexpr Index kSize = 8;
  const std::vector<float> frequencies{1, 0.1F};
  const Index tokens = bench.scaled(30);
  const std::span<const Span> spans = bench.spans({tokens});
  bench.run(PoolKeys{
      {bench.values(tokens, kSize), spans, 4}, bench.f32(1, kSize), 1e-6F, 1, frequencies});
  // With keys of its own, since a rounding in the others might change the choice.
  bench.run(SelectGroups{{bench.values(tokens, kSize), spans, 4},
                         bench.values(tokens, 4 * kSize),
                         3,
                         bench.words(tokens, 2)});
}

void streams(Bench& bench) {
  const Matrix one = bench.values(3, bench.scaled(21));
  const Matrix all = bench.values(3, 3 * one.cols);
  const Matrix others = bench.like(all);
  const Matrix x = bench.f32(3, one.cols);
  const Matrix logits = bench.values(3, 3);
  bench.run(MixStreams{all, others, bench.like(one)});
  bench.run(MixStreamsBackward{all, others, one, bench.like(all), bench.like(all)});
  bench.run(WriteStreams{x, logits, bench.f32(3, all.cols)});
  bench.run(
      WriteStreamsBackward{x, logits, bench.f32(3, all.cols), bench.like(x), bench.like(logits)});
  bench.run(GateValues{all, others, one, bench.like(all)});
  bench.run(GateValuesBackward{all, others, one, bench.like(all), bench.like(all), bench.like(all),
                               bench.like(one)});
}

constexpr std::array kFamilyCases{Case{"routing and its balancing loss", routing},
                                  Case{"experts and their combination", experts},
                                  Case{"convolution", convolution},
                                  Case{"Gated DeltaNet", delta_rule},
                                  Case{"sparse attention's choice of keys", selection},
                                  Case{"several residual streams", streams}};

}  // namespace

std::span<const Case> family_cases() { return kFamilyCases; }

}  // namespace graft::self_test
