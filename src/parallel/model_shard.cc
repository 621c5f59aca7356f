#include "parallel/model_shard.h"

#include <fmt/core.h>

#include <cmath>
#include <map>

namespace graft {
namespace {

// Runs of one rank alone that meet become one.
void append(AxisRuns& runs, Index first, Index count, int copies = 1) {
  if (!runs.empty() && runs.back().end() == first && runs.back().copies == 1 && copies == 1) {
    runs.back().count += count;
  } else {
    runs.push_back({{first, count}, copies});
  }
}

// Adds the places of `heads`, each of `size`, in a stretch of the axis that starts at `start`.
void append_heads(AxisRuns& runs, const AxisRuns& heads, Index size, Index start = 0) {
  for (const AxisRun& run : heads) {
    append(runs, start + run.first * size, run.count * size, run.copies);
  }
}

AxisRuns places_of(const AxisRuns& heads, Index size) {
  AxisRuns runs;
  append_heads(runs, heads, size);
  return runs;
}

// Cuts one block's sublayers, and leaves their specs with what the rank has.
class BlockCutter {
 public:
  explicit BlockCutter(const RankGroup& group) : group_(group) {}

  void cut(AttentionSpec& spec) {
    const AxisRuns heads = part_of(spec.heads);
    const AxisRuns keys = own_key_heads(spec.num_kv_heads);
    const Index size = spec.head_size;
    if (spec.qk_norm && spec.norms_span_heads) {
      // Each norm reads all heads.
      spec.first_head = heads[0].first;
      spec.first_kv_head = keys[0].first;
    } else {
      cuts[Role::Query].outputs = places_of(heads, spec.output_gate ? 2 * size : size);
      cuts[Role::Key].outputs = places_of(keys, size);
    }
    cuts[Role::Value].outputs = places_of(keys, size);
    AxisRuns& fused = cuts[Role::QueryKeyValue].outputs = places_of(heads, size);
    append_heads(fused, keys, size, spec.heads * size);
    append_heads(fused, keys, size, (spec.heads + spec.num_kv_heads) * size);
    cuts[Role::AttentionSinks].outputs = heads;
    cuts[Role::AttentionOutput].inputs = places_of(heads, size);
    spec.heads = heads[0].count;
    spec.num_kv_heads = keys[0].count;
  }

  void cut(MlaSpec& spec) {
    const AxisRuns heads = part_of(spec.heads);
    cuts[Role::Query].outputs = places_of(heads, spec.qk_nope_head_dim + spec.qk_rope_head_dim);
    cuts[Role::QueryUp] = cuts[Role::Query];
    cuts[Role::LatentUp].outputs = places_of(heads, spec.qk_nope_head_dim + spec.value_size);
    cuts[Role::AttentionOutput].inputs = places_of(heads, spec.value_size);
    spec.heads = heads[0].count;
  }

  void cut(GatedDeltaNetSpec& spec) {
    const AxisRuns keys = own_key_heads(spec.num_k_heads);
    const AxisRuns heads =
        spec.tiled_heads ? tiled_heads(spec, keys[0]) : part_of(spec.value_heads);
    AxisRuns& channels = cuts[Role::DeltaConvolution].outputs = places_of(keys, spec.key_size);
    append_heads(channels, keys, spec.key_size, spec.keys());
    append_heads(channels, heads, spec.value_size, 2 * spec.keys());
    AxisRuns& input = cuts[Role::DeltaInput].outputs = channels;
    if (spec.grouped_input) {
      input = by_key_head(spec, keys[0], 2 * spec.key_size, spec.value_size);
    } else if (spec.fused_projections) {
      append_heads(input, heads, spec.value_size, spec.channels());
    }
    cuts[Role::DeltaRates].outputs = by_key_head(spec, keys[0], 0, 1);
    cuts[Role::DeltaGate].outputs = places_of(heads, spec.value_size);
    cuts[Role::DeltaOutput].inputs = places_of(heads, spec.value_size);
    for (const Role role :
         {Role::DeltaStrength, Role::DeltaDecay, Role::DeltaDecayBias, Role::DeltaDecayLog}) {
      cuts[role].outputs = heads;
    }
    spec.num_k_heads = keys[0].count;
    spec.value_heads = total_count(heads);
  }

  void cut(DenseFeedForwardSpec& spec) {
    const AxisRuns own = part_of(spec.width);
    cuts[Role::Gate].outputs = cuts[Role::Up].outputs = cuts[Role::Down].inputs = own;
    cuts[Role::GateUp].outputs = in_both_halves(own, spec.width);
    spec.width = own[0].count;
  }

  void cut(ExpertsSpec& spec) {
    if (spec.dense) cut(*spec.dense);
    const AxisRuns own = part_of(spec.width);
    cuts[Role::ExpertGateUp].outputs =
        spec.gate.interleaved ? places_of(own, 2) : in_both_halves(own, spec.width);
    cuts[Role::ExpertDown].inputs = own;
    spec.width = own[0].count;
    const AxisRuns shared = part_of(spec.shared_width);
    cuts[Role::SharedGate].outputs = cuts[Role::SharedUp].outputs = shared;
    cuts[Role::SharedDown].inputs = shared;
    spec.shared_width = shared[0].count;
  }

  std::map<Role, ModuleCut> cuts;

 private:
  AxisRuns part_of(Index total) const { return {{even_part(total, group_.size, group_.rank)}}; }

  // Where there are fewer than ranks, neighbours hold the same one.
  AxisRuns own_key_heads(Index count) const {
    if (count >= group_.size) return part_of(count);
    const auto copies = static_cast<int>(group_.size / count);
    return {{{group_.rank / copies, 1}, copies}};
  }

  // This rank's part of the value heads that one key head has.
  Range heads_of_key(const GatedDeltaNetSpec& spec, const AxisRun& keys) const {
    return even_part(spec.value_heads / spec.num_k_heads, keys.copies, group_.rank % keys.copies);
  }

  AxisRuns tiled_heads(const GatedDeltaNetSpec& spec, const AxisRun& keys) const {
    const Range tiles = heads_of_key(spec, keys);
    AxisRuns heads;
    for (Index tile = tiles.first; tile < tiles.end(); ++tile) {
      append(heads, tile * spec.num_k_heads + keys.first, keys.count);
    }
    return heads;
  }

  // Each key head has `own` places, and then two stretches with `size` for each of its value heads.
  AxisRuns by_key_head(const GatedDeltaNetSpec& spec, const AxisRun& keys, Index own,
                       Index size) const {
    const Index stretch = spec.value_heads / spec.num_k_heads * size;
    const AxisRuns heads = {{heads_of_key(spec, keys)}};
    AxisRuns runs;
    for (Index key = keys.first; key < keys.end(); ++key) {
      const Index start = key * (own + 2 * stretch);
      if (own > 0) append(runs, start, own, keys.copies);
      append_heads(runs, heads, size, start + own);
      append_heads(runs, heads, size, start + own + stretch);
    }
    return runs;
  }

  static AxisRuns in_both_halves(const AxisRuns& own, Index half) {
    AxisRuns runs = own;
    append_heads(runs, own, 1, half);
    return runs;
  }

  RankGroup group_;
};

bool lies_within_split(Role role) {
  return (role >= Role::Query && role <= Role::DeltaOutput) ||
         (role >= Role::Gate && role <= Role::SharedWeight) || role == Role::ExpertScales ||
         role == Role::Embedding || role == Role::Head;
}

std::string obstacle_of_heads(Index heads, Index num_kv_heads, int ranks) {
  if (heads % ranks != 0) return fmt::format("it does not divide the model's {} heads", heads);
  if (num_kv_heads % ranks == 0 || ranks % num_kv_heads == 0) return "";
  return fmt::format("neither it nor the model's {} KV heads divide the other", num_kv_heads);
}

std::string obstacle_of_width(Index width, int ranks) {
  if (width >= ranks) return "";
  return fmt::format("the model has a layer that is only {} wide", width);
}

std::string obstacle(const AttentionSpec& spec, int ranks) {
  return obstacle_of_heads(spec.heads, spec.num_kv_heads, ranks);
}
std::string obstacle(const MlaSpec& spec, int ranks) {
  return obstacle_of_heads(spec.heads, spec.heads, ranks);
}
std::string obstacle(const GatedDeltaNetSpec& spec, int ranks) {
  return obstacle_of_heads(spec.value_heads, spec.num_k_heads, ranks);
}
std::string obstacle(const DenseFeedForwardSpec& spec, int ranks) {
  return obstacle_of_width(spec.width, ranks);
}
std::string obstacle(const ExpertsSpec& spec, int ranks) {
  const Index shared = spec.shared_width > 0 ? spec.shared_width : spec.width;
  return obstacle_of_width(std::min({spec.width, shared, spec.dense ? spec.dense->width : shared}),
                           ranks);
}

// The last stage has fewer blocks for the head's sake, and every stage has one.
Range blocks_of_stage(const Architecture& model, const RankGroup& stages) {
  const Index blocks = std::ssize(model.spec.blocks);
  const double work =
      static_cast<double>(blocks) * (1 + static_cast<double>(active_weights(model, true)) /
                                             static_cast<double>(active_weights(model, false)));
  const auto start = [&](int stage) -> Index {
    if (stage == stages.size) return blocks;
    return std::clamp<Index>(std::llround(work * stage / stages.size), stage,
                             blocks - (stages.size - stage));
  };
  return {start(stages.rank), start(stages.rank + 1) - start(stages.rank)};
}

}  // namespace

Index total_count(const AxisRuns& runs) {
  Index count = 0;
  for (const AxisRun& run : runs) count += run.count;
  return count;
}

int ModelShard::stage_of(const ModuleSpec& module) const {
  if (module.block == kNoBlock && module.role < Role::FinalNorm) return embeds() ? 0 : -1;
  if (module.block == kNoBlock) return has_head() ? 0 : 1;
  if (module.block < blocks.first) return -1;
  return blocks.contains(module.block) ? 0 : 1;
}

ModelShard shard_model(const Architecture& model, const Mesh& mesh) {
  const RankGroup& group = mesh.tensor;
  ModelShard model_shard{.spec = model.spec,
                         .blocks = blocks_of_stage(model, mesh.stages),
                         .vocabulary = even_part(model.spec.vocabulary, group.size, group.rank)};
  // The first is for the modules outside the blocks.
  std::vector cutters(model_shard.spec.blocks.size() + 1, BlockCutter(group));
  for (std::size_t block = 0; block < model_shard.spec.blocks.size() && !group.alone(); ++block) {
    const auto cut = [&](auto& sublayer) { cutters[block + 1].cut(sublayer); };
    std::visit(cut, model_shard.spec.blocks[block].mixer);
    std::visit(cut, model_shard.spec.blocks[block].feed_forward);
  }
  if (!group.alone()) {
    cutters[0].cuts[Role::Embedding].inputs = {{model_shard.vocabulary}};
    cutters[0].cuts[Role::Head].outputs = {{model_shard.vocabulary}};
  }
  for (const ModuleSpec& module : model.modules) {
    ModuleCut& cut =
        model_shard.cuts.emplace_back(cutters[module.block - kNoBlock].cuts[module.role]);
    cut.experts = even_part(module.experts, mesh.experts.size, mesh.experts.rank);
    cut.within_split = lies_within_split(module.role);
  }
  return model_shard;
}

std::string obstacle_to_tensor_split(const ModelSpec& spec, int ranks) {
  std::string cause = obstacle_of_width(spec.vocabulary, ranks);
  const auto check = [&](const auto& sublayer) {
    if (cause.empty()) cause = obstacle(sublayer, ranks);
  };
  for (const BlockSpec& block : spec.blocks) {
    std::visit(check, block.mixer);
    std::visit(check, block.feed_forward);
  }
  return cause;
}

Index active_weights(const Architecture& model, bool of_head) {
  Index count = 0;
  for (const ModuleSpec& module : model.modules) {
    if (of_head != (module.role == Role::Head)) continue;
    if (module.kind == ModuleKind::Linear) count += module.in * module.out;
    if (module.kind != ModuleKind::Experts) continue;
    const auto& layer = std::get<ExpertsSpec>(model.spec.blocks[module.block].feed_forward);
    count += module.in * module.out * layer.routing.chosen;
  }
  return count;
}

}  // namespace graft
