#include "model/tiny_model.h"

#include <fmt/core.h>

#include <algorithm>

#include "families/architecture.h"
#include "families/family.h"

namespace graft::testing {
namespace {

constexpr Index kArenaBytes = 4 << 20;

// Both layouts of a linear layer occur, block by block, and a head of its own has a bias.
std::vector<ModuleSpec> awkward_modules(const ModelSpec& spec) {
  std::vector<ModuleSpec> modules = list_modules(spec, ModuleNames("", "", false, {}));
  for (ModuleSpec& module : modules) {
    module.name = fmt::format("role {}", static_cast<int>(module.role));
    if (module.kind == ModuleKind::Linear) module.stored_transposed = module.block % 2 == 1;
  }
  modules.back().has_bias = !spec.tied_head;
  return modules;
}

// Block 0's keys are for blocks 2 and 4, and block 1's for block 3.
ModelSpec sharing_spec(Index vocabulary) {
  AttentionSpec sliding{.heads = 2,
                        .num_kv_heads = 1,
                        .head_size = 6,
                        .scale = 0.4F,
                        .window = 4,
                        .rope = 0,
                        .qk_norm = true,
                        .interleaved = true,
                        .rope_magnitude = 1.1F,
                        .soft_cap = 0.8F,
                        .shared_slot = 0};
  AttentionSpec full{.heads = 2,
                     .num_kv_heads = 2,
                     .head_size = 4,
                     .scale = 0.5F,
                     .rope = 0,
                     .value_norm = true,
                     .keys_as_values = true,
                     .shared_slot = 1};
  const DenseFeedForwardSpec fused{.width = 7, .fused_projection = true};
  std::vector<BlockSpec> blocks{{sliding, fused, true, true}, {full, fused, false, true}};
  sliding.reuses_keys = full.reuses_keys = true;
  blocks.insert(blocks.end(),
                {{sliding, fused}, {full, fused, true}, {sliding, fused, false, true}});
  return {.vocabulary = vocabulary,
          .hidden = 11,
          .max_positions = 160,
          .tied_head = true,
          .norm = {.epsilon = 0.3F, .offset = -0.2F},
          .rope_frequencies = {{0.7F, 0.1F}},
          .blocks = blocks,
          .embedding_scale = 1.7F,
          .logit_soft_cap = 1.5F,
          .per_layer_input = {3, vocabulary},
          .long_rope = {5, {0.4F, 0.03F}}};
}

ModelSpec latent_spec(Index vocabulary) {
  const MlaSpec narrow{.heads = 3,
                       .query_rank = 5,
                       .kv_lora_rank = 7,
                       .qk_nope_head_dim = 3,
                       .qk_rope_head_dim = 4,
                       .value_size = 5,
                       .scale = 0.5F,
                       .rope = 0,
                       .interleaved = true,
                       .rope_magnitude = 1.1F,
                       .bias = true,
                       .epsilon = 0.2F};
  MlaSpec direct = narrow;
  direct.query_rank = 0;
  direct.interleaved = direct.bias = false;
  const AttentionSpec gated{.heads = 4,
                            .num_kv_heads = 2,
                            .head_size = 6,
                            .scale = 0.4F,
                            .rope = 0,
                            .qk_norm = true,
                            .norms_span_heads = true,
                            .unit_heads = true,
                            .output_gate = true,
                            .sinks = true,
                            .chunk = 5,
                            .temperature = {0.3F, 3}};
  const DenseFeedForwardSpec dense{.width = 7};
  return {.vocabulary = vocabulary,
          .hidden = 11,
          .max_positions = 160,
          .norm = {.epsilon = 0.3F},
          .rope_frequencies = {{0.7F, 0.1F}},
          .blocks = {{narrow, dense}, {gated, dense}, {direct, dense}}};
}

constexpr GatedDeltaNetSpec kDeltaRule{
    .num_k_heads = 2, .value_heads = 4, .key_size = 5, .value_size = 3, .taps = 4};

ModelSpec hybrid_spec(Index vocabulary) {
  GatedDeltaNetSpec tiled = kDeltaRule;
  tiled.tiled_heads = true;
  GatedDeltaNetSpec grouped = kDeltaRule;
  grouped.fused_projections = grouped.grouped_input = true;
  const MlaSpec latent{.heads = 2,
                       .query_rank = 6,
                       .kv_lora_rank = 7,
                       .qk_nope_head_dim = 3,
                       .qk_rope_head_dim = 4,
                       .value_size = 5,
                       .scale = 0.4F,
                       .rope = 0,
                       .interleaved = true,
                       .epsilon = 0.1F};
  const ExpertsSpec shared{.routing = {.experts = 4, .chosen = 2, .renormalize = true},
                           .width = 5,
                           .shared_width = 7,
                           .shared_weight = true};
  const ExpertsSpec biased{
      .routing = {.experts = 3, .chosen = 1, .scores = RoutingRule::Scores::Sigmoid},
      .width = 6,
      .bias = true,
      .selection_bias = true};
  const DenseFeedForwardSpec dense{.width = 7};
  return {.vocabulary = vocabulary,
          .hidden = 11,
          .max_positions = 160,
          .norm = {.epsilon = 0.1F, .offset = -0.2F},
          .rope_frequencies = {{0.7F, 0.1F}},
          .blocks = {{tiled, shared}, {latent, biased}, {grouped, dense}}};
}

ModelSpec streams_spec(Index vocabulary) {
  GatedDeltaNetSpec fused = kDeltaRule;
  fused.fused_projections = true;
  fused.gate_function = Nonlinearity::Sigmoid;
  const AttentionSpec indexed{.heads = 2,
                              .num_kv_heads = 1,
                              .head_size = 6,
                              .scale = 0.5F,
                              .rope = 0,
                              .indexer = {.heads = 3, .head_size = 6, .budget = 16, .group = 2}};
  const NgramSpec ngrams{.length = 3,
                         .heads = 1,
                         .width = 4,
                         .table_rows = 18,
                         .taps = 3,
                         .end_token = 2,
                         .multipliers = {1000003, 77773, 5557},
                         .sizes = {7, 11},
                         .offsets = {0, 7}};
  const DenseFeedForwardSpec dense{.width = 7};
  return {.vocabulary = vocabulary,
          .hidden = 11,
          .max_positions = 160,
          .norm = {.epsilon = 0.1F},
          .rope_frequencies = {{0.7F, 0.1F}},
          .blocks = {{.mixer = fused, .feed_forward = dense, .ngrams = ngrams}, {indexed, dense}},
          .streams = {.count = 2, .rank = 5}};
}

}  // namespace

ModelSpec tiny_spec(Kind kind, Index vocabulary) {
  if (kind == Kind::Latent) return latent_spec(vocabulary);
  if (kind == Kind::Hybrid) return hybrid_spec(vocabulary);
  if (kind == Kind::Streams) return streams_spec(vocabulary);
  if (kind == Kind::Sharing) return sharing_spec(vocabulary);
  const bool classic = kind == Kind::Classic;
  const AttentionSpec grouped{.heads = 4,
                              .num_kv_heads = 2,
                              .head_size = 6,
                              .scale = 0.4F,
                              .window = 4,
                              .rope = 0,
                              .projection_bias = true,
                              .qk_norm = true};
  const AttentionSpec fused{.heads = 3,
                            .num_kv_heads = 1,
                            .head_size = 6,
                            .scale = 0.5F,
                            .rope = 1,
                            .fused_projection = true,
                            .projection_bias = true,
                            .output_bias = true};
  const AttentionSpec plain{.heads = 2, .num_kv_heads = 2, .head_size = 4, .scale = 0.5F};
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
      modules_(awkward_modules(spec_)),
      weights_(modules_),
      loras_(modules_.size()),
      arena_(std::move(arena)) {
  for (ModuleId id = 0; id < modules_.size(); ++id) {
    const ModuleSpec& own = modules_[id];
    Module& module = weights_[id];
    if (own.is_buffer) {
      module.weight = {arena_.take(DType::F32, 1, own.out)};
    } else if (own.role != Role::Head || !spec_.tied_head) {
      add({"weight", id, own}, own.weight_shape(), module.weight);
    }
    if (own.has_bias) add({"bias", id, own}, own.bias_shape(), module.bias);
    if (!own.is_matrix() || !has_lora({"", id, own, true})) continue;
    const Index copies = std::max<Index>(own.experts, 1);
    add({"A", id, own, true}, {copies * rank, own.in}, loras_[id].a);
    add({"B", id, own, true}, {copies * own.out, rank}, loras_[id].b);
    loras_[id].scale = 0.6F;
  }
  train_only([](const Tensor&) { return false; });
}

TinyModel::TinyModel(ModelSpec spec, const Selection& has_lora, Index rank)
    : TinyModel(std::move(spec), has_lora, rank, Arena(allocate_host(kArenaBytes), kArenaBytes)) {
  Random random(3);
  for (ModuleId id = 0; id < modules_.size(); ++id) {
    for (Index i = 0; modules_[id].is_buffer && i < modules_[id].out; ++i) {
      weights_[id].weight.value.floats()[i] = 0.7F + 0.1F * (modules_[id].block + i);
    }
  }
  for (const Tensor& tensor : tensors_) {
    const double center = !tensor.spec.is_matrix() ? 0.6 : 0;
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
    if (slots_[i] == &weights_[tensor.module].weight) {
      weights_.set_weight(tensor.module, tensor.spec, stored);
    } else {
      *slots_[i] = stored;
    }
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

Batch TinyModel::batch_of(std::span<const Row> rows, float dropout) const {
  Batch batch{.adapter = loras_, .dropout = dropout};
  for (const Row& row : rows) batch.add_labelled(row.tokens, row.labels, row.key);
  return batch;
}

}  // namespace graft::testing
