#include <algorithm>

#include "model/sublayer.h"
#include "ops/attention.h"
#include "ops/lora.h"

namespace graft {
namespace {

// What a token gives to attention. The two parts of its key are all that a KV cache holds.
struct Projected {
  Value q;
  Value latent;
  Value k_rope;

  Projected row_range(Index first, Index count) const {
    return {{q.data.row_range(first, count)},
            {latent.data.row_range(first, count)},
            {k_rope.data.row_range(first, count)}};
  }
};

Projected project(Pass& pass, const BlockContext& block, const MlaSpec& spec, const Value& x) {
  const NormSettings narrow{.epsilon = spec.epsilon};
  const auto first = linear(
      pass, x,
      {&block[spec.query_rank > 0 ? Role::QueryDown : Role::Query], &block[Role::LatentDown]});
  Value q = first[0];
  if (spec.query_rank > 0) {
    q = linear(pass, norm(pass, q, block[Role::QueryDownNorm], narrow), {&block[Role::QueryUp]})[0];
  }
  const Value latent =
      norm(pass, columns(pass, first[1], 0, spec.kv_lora_rank), block[Role::LatentNorm], narrow);
  const Value k_rope = columns(pass, first[1], spec.kv_lora_rank, spec.qk_rope_head_dim);
  if (spec.rope >= 0) {
    const auto rotate = [&](const Value& heads, Index qk_nope_head_dim) {
      rope(pass, heads,
           {block.rope_tables[spec.rope], qk_nope_head_dim + spec.qk_rope_head_dim,
            spec.interleaved, spec.rope_magnitude, qk_nope_head_dim});
    };
    rotate(q, spec.qk_nope_head_dim);
    rotate(k_rope, 0);
  }
  return {q, latent, k_rope};
}

// Each head's own keys and values.
std::array<Value, 2> expand(Pass& pass, const Module& up, const MlaSpec& spec,
                            const Projected& tokens) {
  const auto parts =
      split_heads(pass, linear(pass, tokens.latent, {&up})[0], spec.heads, spec.qk_nope_head_dim);
  return {extend_heads(pass, parts[0], spec.heads, tokens.k_rope), parts[1]};
}

// Runs `gemm_of(head)` for each head, several at a time.
template <class GemmOf>
void multiply_heads(Pass& pass, Index heads, const GemmOf& gemm_of) {
  std::array<Gemm, 32> gemms;
  for (Index first = 0; first < heads; first += std::ssize(gemms)) {
    const Index count = std::min(std::ssize(gemms), heads - first);
    for (Index i = 0; i < count; ++i) gemms[i] = gemm_of(first + i);
    pass.run(Matmul{std::span(gemms).first(count)});
  }
}

Matrix head_of(const Matrix& x, Index head, Index size) { return x.col_range(head * size, size); }

// q . (K latent) = (q K) . latent, where K is a head's key rows of `up`.
Matrix absorb_keys(Pass& pass, const Module& up, const MlaSpec& spec, const Matrix& q) {
  const Index size = spec.kv_lora_rank + spec.qk_rope_head_dim;
  const Matrix absorbed = pass.scratch.take(pass.compute, q.rows, spec.heads * size);
  const auto through = [&](const Matrix& weight, Index head, const Matrix& out, float scale) {
    return Gemm{.out = out, .alpha = scale}.add(
        q.col_range(head * (spec.qk_nope_head_dim + spec.qk_rope_head_dim), spec.qk_nope_head_dim),
        weight.row_range(head * (spec.qk_nope_head_dim + spec.value_size), spec.qk_nope_head_dim));
  };
  const Lora lora = pass.segments[0].lora_of(up);
  const Matrix u =
      lora ? pass.scratch.take(pass.compute, q.rows, spec.heads * lora.rank()) : Matrix{};
  if (lora) {
    multiply_heads(pass, spec.heads, [&](Index head) {
      return through(lora.b.value, head, head_of(u, head, lora.rank()), lora.scale);
    });
  }
  multiply_heads(pass, spec.heads, [&](Index head) {
    Gemm gemm =
        through(up.weight.value, head, absorbed.col_range(head * size, spec.kv_lora_rank), 1);
    if (lora) gemm.add(head_of(u, head, lora.rank()), lora.a.value);
    return gemm;
  });
  pass.run(Copy{by_head(q, spec.heads).col_range(spec.qk_nope_head_dim, spec.qk_rope_head_dim),
                by_head(absorbed, spec.heads).col_range(spec.kv_lora_rank, spec.qk_rope_head_dim)});
  return absorbed;
}

// Each head's mixture of latents goes through that head's value rows of `up`.
void widen_values(Pass& pass, const Module& up, const MlaSpec& spec, const Matrix& mixtures,
                  const Matrix& out) {
  const Lora lora = pass.segments[0].lora_of(up);
  Matrix u;
  if (lora) {
    u = pass.scratch.take(pass.compute, out.rows, spec.heads * lora.rank());
    pass.run(Gemm{.out = by_head(u, spec.heads), .alpha = lora.scale}.add(
        by_head(mixtures, spec.heads), lora.a.value.transposed()));
  }
  multiply_heads(pass, spec.heads, [&](Index head) {
    const Index first = head * (spec.qk_nope_head_dim + spec.value_size) + spec.qk_nope_head_dim;
    const auto rows = [&](const Matrix& all) {
      return all.row_range(first, spec.value_size).transposed();
    };
    Gemm gemm{.out = head_of(out, head, spec.value_size)};
    gemm.add(head_of(mixtures, head, spec.kv_lora_rank), rows(up.weight.value));
    if (lora) gemm.add(head_of(u, head, lora.rank()), rows(lora.b.value));
    return gemm;
  });
}

// For spans that have no past, and no pages.
void attend_expanded(Pass& pass, const Module& up, const MlaSpec& spec, const Projected& tokens,
                     std::span<const Span> spans, const Matrix& out) {
  const auto [k, v] = expand(pass, up, spec, tokens);
  pass.run(Attention{.q = tokens.q.data,
                     .k = k.data,
                     .v = v.data,
                     .spans = spans,
                     .head_size = spec.qk_nope_head_dim + spec.qk_rope_head_dim,
                     .scale = spec.scale,
                     .out = out});
}

// All heads read the KV cache as one KV head, whose first columns are also the values.
void attend_absorbed(Pass& pass, const Module& up, const MlaSpec& spec, const Matrix& q,
                     const Matrix& keys, std::span<const Span> spans, const Matrix& out) {
  const Matrix mixtures = pass.scratch.take(pass.compute, q.rows, spec.heads * spec.kv_lora_rank);
  pass.run(Attention{.q = absorb_keys(pass, up, spec, q),
                     .k = keys,
                     .v = keys.col_range(0, spec.kv_lora_rank),
                     .spans = spans,
                     .head_size = keys.cols,
                     .scale = spec.scale,
                     .out = mixtures});
  widen_values(pass, up, spec, mixtures, out);
}

// The adapter of the segment that holds a token, if it reaches `module`.
std::span<const Lora> adapter_at(const Batch& batch, const Module& module, Index row) {
  const Segment& segment = *std::ranges::find_if(
      batch.segments, [&](const Segment& own) { return own.tokens.contains(row); });
  return segment.lora_of(module) ? segment.loras : std::span<const Lora>();
}

// Both forms multiply by `up` once for each token, and the expanded one has the narrower heads. So
// a span takes that unless it has a past, which would have to be expanded too.
Matrix attend_cached(Pass& pass, const Module& up, const MlaSpec& spec, const Projected& tokens,
                     const Matrix& keys) {
  ensure(up.parts.empty() && !up.bias.value && pass.batch.dropout == 0,
         "a latent's widening to be one plain matmul");
  const auto store = [&](const Matrix& part, Index col) {
    pass.run(
        Copy{.from = part, .to = keys.col_range(col, part.cols), .to_rows = pass.batch.cache_rows});
  };
  store(tokens.latent.data, 0);
  store(tokens.k_rope.data, spec.kv_lora_rank);

  const Matrix out = pass.take(pass.compute, pass.batch.size(), spec.heads * spec.value_size);
  std::array<Span, 128> alike;
  for (std::span<const Span> left = pass.batch.spans; !left.empty();) {
    const bool fresh = left.front().past == 0;
    const Index first = left.front().begin;
    const std::span<const Lora> adapter = adapter_at(pass.batch, up, first);
    const auto is_alike = [&](const Span& span) {
      return (span.past == 0) == fresh &&
             adapter_at(pass.batch, up, span.begin).data() == adapter.data();
    };
    Index rows = 0;
    std::size_t count = 0;
    for (; count < std::min(alike.size(), left.size()) && is_alike(left[count]); ++count) {
      const Span& span = left[count];
      alike[count] = {rows, span.length, span.past, fresh ? Indices{} : span.pages};
      rows += span.length;
    }
    left = left.subspan(count);
    const ArenaScope temporaries(pass.scratch);
    const Projected own = tokens.row_range(first, rows);
    const std::span<const Span> spans = std::span(alike).first(count);
    const Segment segment{{0, rows}, {0, rows}, adapter};
    pass.segments = {&segment, 1};
    if (fresh) {
      attend_expanded(pass, up, spec, own, spans, out.row_range(first, rows));
    } else {
      attend_absorbed(pass, up, spec, own.q.data, keys, spans, out.row_range(first, rows));
    }
    pass.segments = pass.batch.segments;
  }
  return out;
}

}  // namespace

void run_sublayer(Pass& pass, const BlockContext& block, const MlaSpec& spec,
                  const Sublayer& place) {
  const Projected tokens = project(pass, block, spec, place.x);
  const Module& up = block[Role::LatentUp];
  Value mixed;
  if (const BlockKvCache* cache = block.cache(pass)) {
    mixed.data = attend_cached(pass, up, spec, tokens, cache->keys);
  } else {
    const auto [k, v] = expand(pass, up, spec, tokens);
    mixed =
        attend(pass, tokens.q, k, v, {spec.qk_nope_head_dim + spec.qk_rope_head_dim, spec.scale});
  }
  add_output(pass, block, mixed, Role::AttentionOutput, place);
}

}  // namespace graft
