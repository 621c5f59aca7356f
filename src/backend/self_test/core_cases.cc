// The operations that every model needs.

#include "backend/self_test/bench.h"

namespace graft::self_test {
namespace {

void lora_layer(Bench& bench) {
  const Index tokens = bench.scaled(67);
  const Index in = bench.scaled(72);
  const Index out = bench.scaled(40);
  const Matrix x = bench.values(tokens, in);
  const Matrix weight = bench.weight(DType::BF16, out, in);
  const Matrix a = bench.f32(16, in, 0.2);
  const Matrix b = bench.f32(out, 16);
  const Matrix u = bench.values(tokens, 16);
  const Matrix y = bench.values(tokens, out);
  bench.run(Gemm{.out = u, .alpha = 0.5F}.add(x, a.transposed()));
  bench.run(
      Gemm{.out = y, .bias = bench.f32(1, out)}.add(x, weight.transposed()).add(u, b.transposed()));
  bench.run(Gemm{.out = bench.like(x)}.add(y, weight).add(u, a));
  bench.run(Gemm{.out = bench.like(b), .accumulate = true}.add(y.transposed(), u));
  bench.run(Gemm{.out = bench.like(a).transposed(), .accumulate = true}.add(x.transposed(), u));
  bench.run(Gemm{.out = bench.f32(tokens, in)}.add(x, bench.values(in, in)));
  const Matrix deep = bench.values(20, 264);
  bench.run(Gemm{.out = bench.f32(20, 16)}.add(deep, bench.f32(deep.cols, 16)));
  bench.run(ColumnSums{y, bench.f32(1, out)});
}

// Its values are exact in any byte.
void low_precision_layer(Bench& bench) {
  const Matrix x = bench.signs(bench.scaled(20), bench.scaled(40));
  const Matrix weight = bench.signs(bench.scaled(24), x.cols);
  const Matrix dy = bench.signs(x.rows, weight.rows);
  bench.run(Gemm{.out = bench.like(dy)}.add(x, weight.transposed(), true));
  bench.run(Gemm{.out = bench.like(x)}.add(dy, weight, true));
}

void weight_types(Bench& bench) {
  constexpr Index kCols = 256;
  const Index rows = bench.scaled(3);
  const Matrix x = bench.values(2, kCols);
  const Matrix dy = bench.values(20, rows);
  for (int type = 0; type <= static_cast<int>(DType::FP4); ++type) {
    const Matrix weight = bench.weight(static_cast<DType>(type), rows, kCols);
    bench.run(Copy{.from = weight, .to = bench.f32(rows, kCols)});
    bench.run(Gemm{.out = bench.values(2, rows)}.add(x, weight.transposed()));
    bench.run(Gemm{.out = bench.values(20, 24)}.add(dy, weight.col_range(37, 24)));
  }
}

void mixed_adapters(Bench& bench) {
  const Matrix x = bench.values(5, bench.scaled(50));
  const Matrix y = bench.values(5, bench.scaled(70));
  const auto update = [&](Index first, Index rows, Index rank) {
    return LowRankUpdate{x.row_range(first, rows), bench.values(rank, x.cols),
                         bench.values(y.cols, rank), 0.5F, y.row_range(first, rows)};
  };
  const std::array updates{update(0, 1, 16), update(1, 4, 5)};
  bench.run(LowRankUpdates{updates});
}

void rows(Bench& bench) {
  const std::vector<std::int32_t> ids{4, 0, 4, 2, 4};
  const std::vector<std::uint64_t> keys{11, 12, 13, 14, 15};
  const Matrix table = bench.f32(6, bench.scaled(43));
  const Matrix x = bench.values(5, table.cols);
  bench.run(
      Copy{.from = table, .to = x, .from_rows = ids, .scale = 2, .row_scales = bench.f32(5, 1)});
  bench.run(Copy{.from = x, .to = bench.like(table), .to_rows = ids, .accumulate = true});
  bench.run(Dropout{x, bench.like(x), keys, 7, 0.3F});
  bench.run(Fill{bench.like(table), 0.5F});
  bench.upload(std::vector{1.0F, 2.0F, 3.0F}, bench.f32(1, 3));
}

void norms(Bench& bench) {
  for (const bool centered : {false, true}) {
    const Index width = bench.scaled(centered ? 24 : 600);
    const Index groups = centered ? 3 : 1;
    const Matrix x = bench.f32(bench.scaled(3), groups * width);
    const Norm op{x,
                  bench.f32(1, width),
                  bench.f32(1, width),
                  1e-5F,
                  centered,
                  bench.values(x.rows, x.cols),
                  bench.values(x.rows, x.cols),
                  bench.f32(x.rows, groups)};
    bench.run(op);
    bench.run(NormBackward{bench.like(op.y), op.normalized, op.inverse_deviation, op.weight,
                           centered, bench.like(x), true, bench.like(op.weight),
                           bench.like(op.weight)});
  }
}

void activations(Bench& bench) {
  const Matrix x = bench.matrix(bench.compute, 3, bench.scaled(45), 4);
  for (const Nonlinearity function :
       {Nonlinearity::Silu, Nonlinearity::GeluTanh, Nonlinearity::Sigmoid}) {
    const Matrix up = bench.like(x);
    bench.run(Activation{function, x, up, bench.like(x)});
    bench.run(ActivationBackward{function, x, up, bench.like(x), bench.like(x), bench.like(x)});
  }
  bench.run(Activation{Nonlinearity::SoftCap, x, {}, bench.like(x), 2});
}

void rope(Bench& bench) {
  const std::vector<std::int32_t> positions{0, 5, 100000};
  std::vector<float> frequencies(bench.scaled(10));
  for (std::size_t i = 0; i < frequencies.size(); ++i)
    frequencies[i] = 1.0F / static_cast<float>(1 + i * i);
  const Matrix table = bench.f32(3, 2 * std::ssize(frequencies));
  bench.run(RopeTable{positions, frequencies, table});
  for (const bool other : {false, true}) {
    bench.run(Rope{bench.values(3, 2 * (table.cols + 4)), table, table.cols + 4, other, other});
  }
}

void packed_attention(Bench& bench) {
  // Hopper has kernels of its own for all but the shortest rows.
  constexpr std::array<std::array<Index, 2>, 7> kShapes{
      {{12, 70}, {64, 70}, {64, 4}, {128, 28}, {128, 4}, {256, 28}, {256, 4}}};
  for (const auto [size, length] : kShapes) {
    const Index longest = bench.scaled(length);
    const Index tokens = longest + 5;
    const bool plain = size == 128;
    const Attention op{.q = bench.values(tokens, 2 * size),
                       .k = bench.values(tokens, size),
                       .v = bench.values(tokens, size),
                       .spans = bench.spans({5, longest}),
                       .head_size = size,
                       .scale = 0.4F,
                       .window = plain ? 0 : bench.scaled(40),
                       .out = bench.values(tokens, 2 * size),
                       .lse = bench.f32(tokens, 2),
                       .soft_cap = plain ? 0.0F : 5.0F,
                       .sinks = plain ? Matrix{} : bench.f32(1, 2),
                       .remainder = bench.values(tokens, 2 * size)};
    bench.run(op);
    bench.run(AttentionBackward{op, bench.like(op.out), bench.like(op.q), bench.like(op.k),
                                bench.like(op.v), plain ? Matrix{} : bench.like(op.sinks)});
    // A remainder changes sign where the output rounds the other way, so their sum is compared.
    bench.run(Copy{.from = op.out, .to = op.remainder, .accumulate = true});
  }
}

void shared_prefix(Bench& bench) {
  const Index past = bench.scaled(30);
  const std::array spans{Span{0, 3, past},
                         Span{.begin = 3, .length = 2, .past = 1, .earlier_pasts = past}};
  for (const Index size : {12, 32}) {
    const Attention op{bench.values(5, size),
                       bench.values(past + 6, size),
                       bench.values(past + 6, size),
                       spans,
                       size,
                       0.4F,
                       0,
                       bench.values(5, size),
                       bench.f32(5, 1)};
    bench.run(op);
    bench.run(AttentionBackward{op, bench.like(op.out), bench.like(op.q), bench.like(op.k),
                                bench.like(op.v)});
  }
}

void paged_attention(Bench& bench) {
  const std::span<const Span> spans = bench.spans({1, 3}, {bench.scaled(520), 62});
  for (const Index size : {12, 32}) {
    bench.run(Attention{bench.values(4, 4 * size), bench.values(bench.cache_rows(), size),
                        bench.values(bench.cache_rows(), size), spans, size, 0.7F, 0,
                        bench.values(4, 4 * size)});
  }
}

void loss(Bench& bench) {
  const Index slice = bench.scaled(530);
  const std::vector<std::int32_t> labels{3, static_cast<std::int32_t>(slice + 8), 0};
  const Matrix logits = bench.f32(3, slice + 20, 6);
  const Matrix state = bench.f32(3, SoftmaxState::kColumns);
  const Matrix mixture = bench.f32(3, 20);
  const Matrix weights = bench.values(3, logits.cols);
  for (const Index first : {Index{0}, slice}) {
    const Index count = first == 0 ? slice : 20;
    bench.run(FoldLogits{logits.col_range(first, count), first, labels, state,
                         weights.col_range(first, count), mixture});
    bench.run(Copy{.from = bench.like(mixture), .to = mixture, .accumulate = true});
  }
  const std::array dlogprobs{-0.5F, 0.25F, -1.0F};
  bench.run(FinishLogprobs{state, bench.f32(3, 1), mixture, bench.values(3, 20), dlogprobs});
  bench.run(LogitGradient{logits, 0, labels, state, dlogprobs, bench.like(weights)});
}

void optimizer(Bench& bench) {
  const Matrix gradient = bench.f32(1, bench.scaled(9001));
  const Matrix second_moment = bench.like(gradient);
  bench.run(SumSquares{gradient, bench.f32(1, 1)});
  bench.run(Fill{second_moment, 0.01F});
  bench.run(Update{bench.like(gradient), gradient, bench.like(gradient), second_moment, 0.5F, 0.1,
                   0.2, 0.9, 0.999, 1e-8, 3});
}

constexpr std::array kCases{Case{"matmuls, with LoRA and gradients", lora_layer},
                            Case{"8-bit matmuls", low_precision_layer},
                            Case{"weights of every type", weight_types},
                            Case{"mixed adapters", mixed_adapters},
                            Case{"embeddings, copies and dropout", rows},
                            Case{"norms", norms},
                            Case{"activations", activations},
                            Case{"RoPE", rope},
                            Case{"attention on packed rows", packed_attention},
                            Case{"attention to a shared prefix", shared_prefix},
                            Case{"attention to a paged KV cache", paged_attention},
                            Case{"cross-entropy", loss},
                            Case{"AdamW and the gradient's norm", optimizer}};

}  // namespace

std::span<const Case> core_cases() { return kCases; }

}  // namespace graft::self_test
