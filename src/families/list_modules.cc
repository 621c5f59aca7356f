#include <fmt/core.h>

#include <algorithm>

#include "families/architecture.h"
#include "families/family.h"

namespace graft {
namespace {

class ModuleLister {
 public:
  ModuleLister(const ModelSpec& spec, const ModuleNames& names) : spec_(spec), names_(names) {}

  std::vector<ModuleSpec> list() && {
    embedding(Role::Embedding, spec_.vocabulary, spec_.hidden);
    if (spec_.learned_positions) {
      embedding(Role::PositionEmbedding, spec_.max_positions, spec_.hidden);
    }
    const PerLayerInputSpec& per_layer = spec_.per_layer_input;
    if (per_layer.width > 0) {
      const Index all_blocks = per_layer.width * std::ssize(spec_.blocks);
      embedding(Role::PerLayerEmbedding, per_layer.vocabulary, all_blocks);
      linear(Role::PerLayerProjection, spec_.hidden, all_blocks, false);
      norm(Role::PerLayerProjectionNorm, per_layer.width);
    }
    for (const BlockSpec& block : spec_.blocks) {
      ++block_;
      list_block(block);
    }
    block_ = kNoBlock;
    stream_reader(Role::FinalNorm, Role::FinalStreamsDown, Role::FinalStreamsUp);
    modules_.push_back(
        {"lm_head", Role::Head, kNoBlock, ModuleKind::Linear, spec_.hidden, spec_.vocabulary});
    return std::move(modules_);
  }

 private:
  void list_block(const BlockSpec& block) {
    if (block.ngrams) sublayer(*block.ngrams);
    stream_reader(Role::MixerNorm, Role::MixerStreamsDown, Role::MixerStreamsUp);
    stream_writer(Role::MixerStreamsWrite);
    std::visit([this](const auto& mixer) { this->sublayer(mixer); }, block.mixer);
    if (block.output_norms) norm(Role::MixerOutputNorm, spec_.hidden);
    stream_reader(Role::FeedForwardNorm, Role::FeedForwardStreamsDown, Role::FeedForwardStreamsUp);
    stream_writer(Role::FeedForwardStreamsWrite);
    std::visit([this](const auto& layer) { this->sublayer(layer); }, block.feed_forward);
    if (block.output_norms) norm(Role::FeedForwardOutputNorm, spec_.hidden);
    if (const Index width = spec_.per_layer_input.width; width > 0) {
      linear(Role::PerLayerGate, spec_.hidden, width, false);
      linear(Role::PerLayerOutput, width, spec_.hidden, false);
      norm(Role::PerLayerOutputNorm, spec_.hidden);
    }
    if (block.scales_stream) vector(Role::StreamScale, 1).is_buffer = true;
  }

  Index all_streams() const { return std::max<Index>(spec_.streams.count, 1) * spec_.hidden; }

  void stream_reader(Role norm_role, Role down, Role up) {
    norm(norm_role, all_streams());
    if (spec_.streams.count == 0) return;
    linear(down, all_streams(), spec_.streams.rank, false);
    linear(up, spec_.streams.rank, all_streams(), false);
  }

  void stream_writer(Role role) {
    if (spec_.streams.count > 0) linear(role, all_streams(), spec_.streams.count, false);
  }

  void sublayer(const NgramSpec& ngrams) {
    const Index width = (ngrams.length - 1) * ngrams.heads * ngrams.width;
    embedding(Role::NgramEmbedding, ngrams.table_rows, ngrams.width);
    linear(Role::NgramKey, width, all_streams(), false);
    linear(Role::NgramValue, width, spec_.hidden, false);
    for (const Role role : {Role::NgramKeyNorm, Role::NgramQueryNorm, Role::NgramConvolutionNorm}) {
      norm(role, all_streams());
    }
    convolution(Role::NgramConvolution, ngrams.taps, all_streams());
  }

  void sublayer(const AttentionSpec& attention) {
    const Index queries = attention.heads * attention.head_size;
    const Index keys = attention.num_kv_heads * attention.head_size;
    const bool has_keys = !attention.reuses_keys;
    if (attention.fused_projection) {
      linear(Role::QueryKeyValue, spec_.hidden, queries + 2 * keys, attention.projection_bias);
    } else {
      linear(Role::Query, spec_.hidden, attention.output_gate ? 2 * queries : queries,
             attention.projection_bias);
      if (has_keys) linear(Role::Key, spec_.hidden, keys, attention.projection_bias);
      if (has_keys && !attention.keys_as_values) {
        linear(Role::Value, spec_.hidden, keys, attention.projection_bias);
      }
    }
    if (attention.qk_norm) {
      norm(Role::QueryNorm, attention.norms_span_heads ? queries : attention.head_size);
      if (has_keys) norm(Role::KeyNorm, attention.norms_span_heads ? keys : attention.head_size);
    }
    if (attention.sinks) vector(Role::AttentionSinks, attention.heads);
    if (const IndexerSpec& indexer = attention.indexer; indexer.heads > 0) {
      linear(Role::IndexProjection, spec_.hidden, (indexer.heads + 1) * indexer.head_size, false);
      norm(Role::IndexQueryNorm, indexer.head_size);
      norm(Role::IndexKeyNorm, indexer.head_size);
    }
    linear(Role::AttentionOutput, queries, spec_.hidden, attention.output_bias);
  }

  void sublayer(const MlaSpec& latent) {
    const Index queries = latent.heads * (latent.qk_nope_head_dim + latent.qk_rope_head_dim);
    if (latent.query_rank == 0) {
      linear(Role::Query, spec_.hidden, queries, false);
    } else {
      linear(Role::QueryDown, spec_.hidden, latent.query_rank, latent.bias);
      norm(Role::QueryDownNorm, latent.query_rank);
      linear(Role::QueryUp, latent.query_rank, queries, false);
    }
    linear(Role::LatentDown, spec_.hidden, latent.kv_lora_rank + latent.qk_rope_head_dim,
           latent.bias);
    norm(Role::LatentNorm, latent.kv_lora_rank);
    linear(Role::LatentUp, latent.kv_lora_rank,
           latent.heads * (latent.qk_nope_head_dim + latent.value_size), false);
    linear(Role::AttentionOutput, latent.heads * latent.value_size, spec_.hidden, latent.bias);
  }

  void sublayer(const GatedDeltaNetSpec& delta) {
    if (delta.fused_projections) {
      linear(Role::DeltaInput, spec_.hidden, delta.channels() + delta.values(), false);
      linear(Role::DeltaRates, spec_.hidden, 2 * delta.value_heads, false);
    } else {
      linear(Role::DeltaInput, spec_.hidden, delta.channels(), false);
      linear(Role::DeltaGate, spec_.hidden, delta.values(), false);
      linear(Role::DeltaStrength, spec_.hidden, delta.value_heads, false);
      linear(Role::DeltaDecay, spec_.hidden, delta.value_heads, false);
    }
    convolution(Role::DeltaConvolution, delta.taps, delta.channels());
    vector(Role::DeltaDecayBias, delta.value_heads);
    vector(Role::DeltaDecayLog, delta.value_heads);
    norm(Role::DeltaNorm, delta.value_size);
    linear(Role::DeltaOutput, delta.values(), spec_.hidden, false);
  }

  void sublayer(const ExpertsSpec& layer) {
    const Index count = layer.routing.experts;
    if (layer.dense) {
      sublayer(*layer.dense);
      norm(Role::DenseOutputNorm, spec_.hidden);
      vector(Role::RouterNorm, spec_.hidden);
      vector(Role::ExpertScales, count);
      norm(Role::ExpertsNorm, spec_.hidden);
    }
    linear(Role::Router, spec_.hidden, count, layer.bias);
    modules_.back().is_custom = !names_.linear_router;
    if (layer.selection_bias) vector(Role::SelectionBias, count).is_buffer = true;
    experts(Role::ExpertGateUp, spec_.hidden, 2 * layer.width, layer);
    experts(Role::ExpertDown, layer.width, spec_.hidden, layer);
    if (layer.shared_width > 0) {
      linear(Role::SharedGate, spec_.hidden, layer.shared_width, false);
      linear(Role::SharedUp, spec_.hidden, layer.shared_width, false);
      linear(Role::SharedDown, layer.shared_width, spec_.hidden, false);
      if (layer.shared_weight) linear(Role::SharedWeight, spec_.hidden, 1, false);
    }
    if (layer.dense) norm(Role::ExpertsOutputNorm, spec_.hidden);
  }

  void sublayer(const DenseFeedForwardSpec& layer) {
    if (layer.fused_projection) {
      linear(Role::GateUp, spec_.hidden, 2 * layer.width, layer.bias);
    } else {
      if (layer.gated) linear(Role::Gate, spec_.hidden, layer.width, layer.bias);
      linear(Role::Up, spec_.hidden, layer.width, layer.bias);
    }
    linear(Role::Down, layer.width, spec_.hidden, layer.bias);
  }

  void embedding(Role role, Index ids, Index width) {
    modules_.push_back({name(role), role, block_, ModuleKind::Embedding, ids, width, false, true});
  }

  void norm(Role role, Index size) {
    modules_.push_back({name(role), role, block_, ModuleKind::Norm, 1, size, spec_.norm.centered});
  }

  ModuleSpec& vector(Role role, Index size) {
    modules_.push_back({name(role), role, block_, ModuleKind::Vector, 1, size});
    modules_.back().is_bare = true;
    return modules_.back();
  }

  void convolution(Role role, Index taps, Index channels) {
    modules_.push_back({name(role), role, block_, ModuleKind::Convolution, taps, channels});
  }

  void experts(Role role, Index in, Index out, const ExpertsSpec& layer) {
    modules_.push_back({name(role), role, block_, ModuleKind::Experts, in, out, layer.bias,
                        names_.transposed_experts});
    modules_.back().is_bare = true;
    modules_.back().experts = layer.routing.experts;
  }

  void linear(Role role, Index in, Index out, bool bias) {
    modules_.push_back(
        {name(role), role, block_, ModuleKind::Linear, in, out, bias, names_.transposed});
  }

  std::string name(Role role) const {
    const std::string_view own = names_.roles[static_cast<std::size_t>(role)];
    if (block_ == kNoBlock) return fmt::format("{}.{}", names_.body, own);
    return fmt::format("{}.{}.{}.{}", names_.body, names_.blocks, block_, own);
  }

  const ModelSpec& spec_;
  const ModuleNames& names_;
  int block_ = kNoBlock;
  std::vector<ModuleSpec> modules_;
};

}  // namespace

std::vector<ModuleSpec> list_modules(const ModelSpec& spec, const ModuleNames& names) {
  return ModuleLister(spec, names).list();
}

}  // namespace graft
