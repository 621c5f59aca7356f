#include "parallel/shard_layout.h"

#include <algorithm>

#include "platform/arithmetic.h"

namespace graft {
namespace {

// Each tensor starts on a KV cache line, in bf16 too.
constexpr Index kAlignedValues = 32;
constexpr Index kAlignedBytes = 64;

// The runs that lie in `part`, counted from its start. No runs mean all.
AxisRuns runs_within(const AxisRuns& runs, Range part) {
  if (runs.empty()) return {{{0, part.count}}};
  AxisRuns result;
  for (const AxisRun& run : runs) {
    const Range common = overlap(run, part);
    if (common.count > 0) result.push_back({{common.first - part.first, common.count}});
  }
  return result;
}

void add_frozen(ModuleId id, const ModuleSpec& module, const ModuleCut& cut, const HeldWeight& held,
                Bundle& bundle) {
  const bool transposed = module.stored_transposed != held.transposed;
  const Index parts_each = std::ssize(held.parts) / std::max<Index>(module.experts, 1);
  const Range experts = module.experts > 0 ? cut.experts : Range{0, 1};
  for (Index expert = experts.first; expert < experts.end(); ++expert) {
    Index first_output = 0;
    for (const HeldMatrix& part : std::span(held.parts).subspan(expert * parts_each, parts_each)) {
      const Index outputs = transposed ? part.cols() : part.rows.count;
      AxisRuns rows = runs_within(cut.outputs, {first_output, outputs});
      AxisRuns cols = runs_within(cut.inputs, {0, transposed ? part.rows.count : part.cols()});
      first_output += outputs;
      if (rows.empty()) continue;
      if (transposed) std::swap(rows, cols);
      bundle.frozen.push_back({id, FrozenMatrix(part, rows, cols), transposed});
    }
  }
}

// Shards are of about equal size, and end where a row does, and so a block of its type.
void lay_out_frozen(Bundle& bundle, int shards) {
  struct Table {
    Range bytes;
    Index row_bytes;
  };
  std::vector<Table> tables;
  Index& end = bundle.gathered_bytes;
  for (LocalMatrix& local : bundle.frozen) {
    for (int table = 0; table < local.matrix.tables(); ++table) {
      const Index row_bytes = local.matrix.row_bytes(table);
      local.byte_offsets.at(table) = end;
      tables.push_back({{end, local.matrix.rows() * row_bytes}, row_bytes});
      end = round_up(tables.back().bytes.end(), kAlignedBytes);
    }
  }
  auto table = tables.begin();
  Index first = 0;
  for (int shard = 0; shard < shards; ++shard) {
    Index cut = even_part(end, shards, shard).end();
    while (table != tables.end() && table->bytes.end() <= cut) ++table;
    if (table != tables.end() && table->bytes.contains(cut)) {
      cut -= (cut - table->bytes.first) % table->row_bytes;
    }
    bundle.frozen_bytes.push_back({first, cut - first});
    first = cut;
  }
}

Index byte_of(const Bundle& bundle, Index value) {
  const auto next = std::ranges::upper_bound(bundle.trained, value, {}, &LocalTensor::offset);
  const LocalTensor& tensor = *std::prev(next);
  return tensor.byte_offset + float_bytes(tensor.type, value - tensor.offset);
}

// Deals out `count` units of `unit` values, from `first` on.
void add_slicing(Bundle& bundle, const RankGroup& shards, Index first, Index count, Index unit) {
  Slicing& slicing = bundle.slicings.emplace_back(Slicing{.shard_offset = bundle.shard.end()});
  for (int shard = 0; shard < shards.size; ++shard) {
    const Range units = even_part(count, shards.size, shard);
    const Range values{first + units.first * unit, units.count * unit};
    const Index start = byte_of(bundle, values.first);
    slicing.values.push_back(values);
    slicing.bytes.push_back({start, byte_of(bundle, values.end()) - start});
  }
  bundle.shard.count += round_up(slicing.values[shards.rank].count, kAlignedValues);
}

void lay_out_trained(Bundle& bundle, const RankGroup& shards, bool by_rows) {
  // So that few updates cover them.
  std::ranges::stable_partition(bundle.trained,
                                [](const LocalTensor& tensor) { return tensor.whole->decays; });
  for (LocalTensor& tensor : bundle.trained) {
    const Index padded = round_up(tensor.cut.size(), kAlignedValues);
    tensor.offset = bundle.length;
    tensor.byte_offset = bundle.gathered_bytes;
    bundle.length += padded;
    bundle.gathered_bytes += float_bytes(tensor.type, padded);
  }
  if (bundle.trained.empty()) return;
  if (!by_rows || shards.alone()) {
    return add_slicing(bundle, shards, 0, bundle.length / kAlignedValues, kAlignedValues);
  }
  for (const LocalTensor& tensor : bundle.trained) {
    const Index unit = tensor.whole->shape.size() == 1 ? 1 : tensor.cut.col_count();
    add_slicing(bundle, shards, tensor.offset, tensor.cut.size() / unit, unit);
  }
}

void list_pieces(Bundle& bundle, const Spread& spread, const RankGroup& tensor_group) {
  for (const Slicing& slicing : bundle.slicings) {
    const Range own = slicing.values[spread.shards.rank];
    for (const LocalTensor& tensor : bundle.trained) {
      for (const AxisRun& run : tensor.holders) {
        const Range common = overlap({tensor.offset + run.first, run.count}, own);
        if (common.count == 0) continue;
        const bool first_holder = spread.replicas.rank == 0 && tensor_group.rank % run.copies == 0;
        bundle.pieces.push_back({&tensor,
                                 {common.first - tensor.offset, common.count},
                                 slicing.shard_offset + common.first - own.first,
                                 first_holder && !tensor.borrowed});
      }
    }
  }
}

}  // namespace

ShardLayout::ShardLayout(const TrainedTensors& tensors, const ModelShard& model_shard,
                         const Mesh& mesh, bool of_experts, const LayoutSettings& settings,
                         Index shard_start)
    : spread(of_experts ? mesh.expert_weights : mesh.weights),
      in_place(spread.shards.alone() && !settings.offloads),
      bundles(1 + model_shard.blocks.count),
      shard_end(shard_start) {
  const ModelWeights& model = tensors.model();
  const auto is_here = [&](const ModuleSpec& module) {
    return model_shard.stage_of(module) == 0 &&
           of_experts == (module.kind == ModuleKind::Experts && !mesh.experts.alone());
  };

  for (const TrainedTensor& whole : tensors.all()) {
    const ModuleSpec& module = model.modules()[whole.module];
    const bool borrowed = whole.tied && !model_shard.embeds() && is_here(model.modules().back());
    if (!is_here(module) && !borrowed) continue;
    const ModuleCut& cut = model_shard.cuts[whole.module];
    LocalTensor local{&whole, cut_tensor(module, cut, whole.part, whole.shape, mesh.tensor)};
    if (local.cut.size() == 0) continue;
    const bool is_bias = whole.part == TensorPart::Bias;
    local.holders =
        runs_by_holders(local.cut, whole.shape, mesh.tensor, is_bias && !cut.inputs.empty());
    local.has_partial_gradient = cut.within_split;
    local.borrowed = borrowed;
    // The matmuls would round it as they read it.
    if (!in_place && module.is_matrix() && !is_bias) local.type = settings.compute;
    bundles[bundle_of(model_shard, module.block)].trained.push_back(std::move(local));
  }

  for (ModuleId id = 0; settings.holds_frozen && id < model.modules().size(); ++id) {
    const ModuleSpec& module = model.modules()[id];
    if (!is_here(module) || !module.is_matrix() || tensors.trains(id, TensorPart::Weight)) continue;
    if (module.role == Role::Head && model_shard.embeds() && tensors.ties_head()) continue;
    const SavedModule* saved = tensors.saved(id);
    const auto hold = [&] {
      if (saved == nullptr || !saved->weight) {
        return hold_weight(model.spec(), module, model.tensors(id), settings.quantized);
      }
      const StoredTensor& weight = *saved->weight;
      return hold_weight(model.spec(), module,
                         module.experts > 0 ? split_experts(weight) : ModuleTensors{weight}, {});
    };
    add_frozen(id, module, model_shard.cuts[id], hold(),
               bundles[bundle_of(model_shard, module.block)]);
  }

  for (Bundle& bundle : bundles) {
    lay_out_frozen(bundle, spread.shards.size);
    bundle.frozen_shard_offset = frozen_shard_bytes;
    frozen_shard_bytes += round_up(bundle.frozen_bytes[spread.shards.rank].count, kAlignedBytes);
    bundle.shard.first = shard_end;
    lay_out_trained(bundle, spread.shards, settings.by_rows);
    list_pieces(bundle, spread, mesh.tensor);
    shard_end = bundle.shard.end();
  }
}

}  // namespace graft
