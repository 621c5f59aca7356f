#include "model/tiny_model.h"

#include <fmt/core.h>

#include <algorithm>

namespace graft::testing {
namespace {

constexpr Index kArenaBytes = 4 << 20;

std::vector<ModuleSpec> list_modules(const ModelSpec& spec) {
  std::vector<ModuleSpec> modules;
  int block = kNoBlock;
  // Both layouts of a linear layer occur, block by block.
  const auto linear = [&](const char* name, Role role, Index in, Index out, bool bias) {
    modules.push_back({name, role, block, ModuleKind::Linear, in, out, bias, block % 2 == 1});
  };
  const auto norm = [&](const char* name, Role role, Index size) {
    modules.push_back({name, role, block, ModuleKind::Norm, 1, size, spec.norm.centered});
  };
  const auto table = [&](const char* name, Role role, Index ids) {
    modules.push_back({name, role, block, ModuleKind::Embedding, ids, spec.hidden, false, true});
  };

  table("embedding", Role::Embedding, spec.vocabulary);
  if (spec.learned_positions) table("positions", Role::PositionEmbedding, spec.max_positions);
  for (block = 0; block < std::ssize(spec.blocks); ++block) {
    const auto& mixer = std::get<AttentionSpec>(spec.blocks[block].mixer);
    const auto& dense = std::get<DenseFeedForwardSpec>(spec.blocks[block].feed_forward);
    const Index queries = mixer.heads * mixer.head_size;
    const Index keys = mixer.key_heads * mixer.head_size;
    norm("mixer norm", Role::MixerNorm, spec.hidden);
    if (mixer.fused_projection) {
      linear("qkv", Role::QueryKeyValue, spec.hidden, queries + 2 * keys, mixer.projection_bias);
    } else {
      linear("query", Role::Query, spec.hidden, queries, mixer.projection_bias);
      linear("key", Role::Key, spec.hidden, keys, mixer.projection_bias);
      linear("value", Role::Value, spec.hidden, keys, mixer.projection_bias);
    }
    if (mixer.head_norms) {
      norm("query norm", Role::QueryNorm, mixer.head_size);
      norm("key norm", Role::KeyNorm, mixer.head_size);
    }
    linear("output", Role::AttentionOutput, queries, spec.hidden, mixer.output_bias);
    norm("feed-forward norm", Role::FeedForwardNorm, spec.hidden);
    if (dense.gated) linear("gate", Role::Gate, spec.hidden, dense.width, dense.bias);
    linear("up", Role::Up, spec.hidden, dense.width, dense.bias);
    linear("down", Role::Down, dense.width, spec.hidden, dense.bias);
  }
  block = kNoBlock;
  norm("final norm", Role::FinalNorm, spec.hidden);
  linear("head", Role::Head, spec.hidden, spec.vocabulary, !spec.tied_head);
  return modules;
}

}  // namespace

ModelSpec tiny_spec(bool classic, Index vocabulary) {
  const AttentionSpec grouped{.heads = 4,
                              .key_heads = 2,
                              .head_size = 6,
                              .scale = 0.4F,
                              .window = 4,
                              .rope = 0,
                              .projection_bias = true,
                              .head_norms = true};
  const AttentionSpec fused{.heads = 3,
                            .key_heads = 1,
                            .head_size = 6,
                            .scale = 0.5F,
                            .rope = 1,
                            .fused_projection = true,
                            .projection_bias = true,
                            .output_bias = true};
  const AttentionSpec plain{.heads = 2, .key_heads = 2, .head_size = 4, .scale = 0.5F};
  return {.vocabulary = vocabulary,
          .hidden = 11,
          .max_positions = 160,
          .learned_positions = classic,
          .tied_head = classic,
          .norm = {0.01F, classic},
          .rope_frequencies = {{1, 0.3F, 0.02F}, {0.7F, 0.1F}},
          .blocks = {{grouped, DenseFeedForwardSpec{13, Nonlinearity::Silu, true, false}},
                     {fused, DenseFeedForwardSpec{17, Nonlinearity::GeluTanh, false, true}},
                     {plain, DenseFeedForwardSpec{9, Nonlinearity::GeluTanh, true, true}}}};
}

std::span<float> Tensor::values() const {
  return {parameter.value.floats(), static_cast<std::size_t>(parameter.value.size())};
}

std::span<float> Tensor::gradient() const { return {parameter.gradient.floats(), values().size()}; }

TinyModel::TinyModel(ModelSpec spec, const Selection& has_lora, Index rank, Arena arena)
    : spec_(std::move(spec)),
      modules_(list_modules(spec_)),
      weights_(modules_),
      arena_(std::move(arena)) {
  for (ModuleId id = 0; id < modules_.size(); ++id) {
    const ModuleSpec& own = modules_[id];
    Module& module = weights_[id];
    if (own.role != Role::Head || !spec_.tied_head) {
      add({"weight", id, own}, own.weight_shape(), module.weight);
    }
    if (own.has_bias) add({"bias", id, own}, {own.out}, module.bias);
    if (own.kind == ModuleKind::Norm || !has_lora({"", id, own, true})) continue;
    add({"A", id, own, true}, {rank, own.in}, module.lora.a);
    add({"B", id, own, true}, {own.out, rank}, module.lora.b);
    module.lora.scale = 0.6F;
  }
  train_only([](const Tensor&) { return false; });
}

TinyModel::TinyModel(ModelSpec spec, const Selection& has_lora)
    : TinyModel(std::move(spec), has_lora, 3, Arena(allocate_host(kArenaBytes), kArenaBytes)) {
  Random random(3);
  for (const Tensor& tensor : tensors_) {
    const double center = tensor.spec.kind == ModuleKind::Norm ? 0.6 : 0;
    for (float& value : tensor.values())
      value = static_cast<float>(center + random.uniform() - 0.5);
  }
}

TinyModel TinyModel::without_values(ModelSpec spec, const Selection& has_lora, Index rank) {
  return {std::move(spec), has_lora, rank, Arena()};
}

void TinyModel::add(Tensor tensor, const Shape& shape, Parameter& slot) {
  const auto take = [&] {
    return as_matrix(arena_.take(DType::F32, 1, element_count(shape)).data, DType::F32, shape);
  };
  tensor.name = fmt::format("block {}, {}, {}", tensor.spec.block, tensor.spec.name, tensor.name);
  tensor.parameter = {take(), take()};
  tensors_.push_back(tensor);
  slots_.push_back(&slot);
}

void TinyModel::train_only(const Selection& trains) {
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const Tensor& tensor = tensors_[i];
    const Parameter stored = trains(tensor) ? tensor.parameter : Parameter{tensor.parameter.value};
    const bool is_weight = slots_[i] == &weights_[tensor.module].weight;
    *slots_[i] = is_weight ? oriented(stored, tensor.spec) : stored;
  }
  if (spec_.tied_head) weights_[modules_.size() - 1].weight = weights_[0].weight.transposed();
}

std::vector<std::vector<float>> TinyModel::take_gradients() {
  std::vector<std::vector<float>> gradients;
  for (const Tensor& tensor : tensors_) {
    const std::span<float> gradient = tensor.gradient();
    gradients.emplace_back(gradient.begin(), gradient.end());
    std::fill(gradient.begin(), gradient.end(), 0.0F);
  }
  return gradients;
}

std::vector<Row> random_rows(const std::vector<Index>& lengths, Index vocabulary) {
  Random random(5);
  std::vector<Row> rows;
  for (const Index length : lengths) {
    Row& row = rows.emplace_back(Row{.key = random.next()});
    for (Index i = 0; i < length; ++i) {
      row.tokens.push_back(static_cast<TokenId>(random.below(vocabulary)));
    }
    // The last token of the vocabulary lies in the head's last slice.
    row.tokens.back() = static_cast<TokenId>(vocabulary - 1);
    row.labels = row.tokens;
    for (Index i = 0; i + 1 < length; ++i) {
      if (random.below(4) == 0) row.labels[i] = kNoLabel;
    }
  }
  return rows;
}

Batch batch_of(std::span<const Row> rows, float dropout) {
  Batch batch{.dropout = dropout};
  for (const Row& row : rows) batch.add_labelled(row.tokens, row.labels, row.key);
  return batch;
}

}  // namespace graft::testing
