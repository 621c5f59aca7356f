#include "model/block.h"

#include "ops/ops.h"

namespace graft {
namespace {

NormSettings norm_settings(const BlockContext& block) {
  return {block.spec.norm.epsilon, block.spec.norm.centered};
}

std::array<Value, 3> project(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                             const Value& x) {
  if (!spec.fused_projection) {
    return linear(pass, x, {&block[Role::Query], &block[Role::Key], &block[Role::Value]});
  }
  const Value all = linear(pass, x, {&block[Role::QueryKeyValue]})[0];
  const Index queries = spec.heads * spec.head_size;
  const Index keys = spec.key_heads * spec.head_size;
  return {columns(pass, all, 0, queries), columns(pass, all, queries, keys),
          columns(pass, all, queries + keys, keys)};
}

void run_sublayer(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                  Stream& hidden) {
  const Value x = norm(pass, hidden, block[Role::MixerNorm], norm_settings(block));
  auto [q, k, v] = project(pass, block, spec, x);
  if (spec.head_norms) {
    q = norm(pass, q, block[Role::QueryNorm], norm_settings(block));
    k = norm(pass, k, block[Role::KeyNorm], norm_settings(block));
  }
  if (spec.rope >= 0) {
    rope(pass, q, block.rope_tables[spec.rope], spec.head_size);
    rope(pass, k, block.rope_tables[spec.rope], spec.head_size);
  }
  const KeyValueCache* cache = pass.batch.cache.empty() ? nullptr : &pass.batch.cache[block.index];
  const Value mixed = attend(pass, q, k, v, {spec.head_size, spec.scale, spec.window, cache});
  add_linear(pass, mixed, block[Role::AttentionOutput], hidden);
}

void run_sublayer(Pass& pass, const BlockContext& block, const DenseFeedForwardSpec& spec,
                  Stream& hidden) {
  const Value x = norm(pass, hidden, block[Role::FeedForwardNorm], norm_settings(block));
  const auto wide = spec.gated ? linear(pass, x, {&block[Role::Gate], &block[Role::Up]})
                               : linear(pass, x, {&block[Role::Up]});
  add_linear(pass, activate(pass, spec.function, wide[0], wide[1]), block[Role::Down], hidden);
}

}  // namespace

BlockState BlockState::checkpoint(Pass& pass) const {
  BlockState copy = *this;
  copy.hidden.data = pass.saved.take(DType::F32, hidden.data.rows, hidden.data.cols);
  pass.run(Copy{.from = hidden.data, .to = copy.hidden.data});
  return copy;
}

void run_block(Pass& pass, const BlockContext& block, BlockState& state) {
  const auto run = [&](const auto& sublayer) {
    const SublayerScope scope(pass);
    run_sublayer(pass, block, sublayer, state.hidden);
  };
  std::visit(run, block.spec.blocks[block.index].mixer);
  std::visit(run, block.spec.blocks[block.index].feed_forward);
}

}  // namespace graft
