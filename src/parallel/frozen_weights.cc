#include "parallel/frozen_weights.h"

#include "platform/arithmetic.h"

namespace graft {

FrozenWeights::FrozenWeights(const TrainedTensors& tensors, const ModelShard& model_shard,
                             const RankGroup& tensor, Memories memories, Weights& weights)
    : tensors_(tensors),
      model_shard_(model_shard),
      tensor_(tensor),
      memories_(memories),
      weights_(weights) {}

void FrozenWeights::bind_vectors() {
  vector_bytes_ = 0;
  const std::span<const ModuleSpec> modules = tensors_.model().modules();
  for (ModuleId id = 0; id < modules.size(); ++id) {
    if (model_shard_.stage_of(modules[id]) != 0) continue;
    if (!modules[id].is_matrix()) bind_vector(id, TensorPart::Weight);
    if (modules[id].has_bias) bind_vector(id, TensorPart::Bias);
  }
}

void FrozenWeights::bind_vector(ModuleId id, TensorPart part) {
  if (tensors_.trains(id, part)) return;
  const ModuleSpec& module = tensors_.model().modules()[id];
  const ModuleTensors& stored = tensors_.model().tensors(id);
  const SavedModule* saved = tensors_.saved(id);
  const bool is_bias = part == TensorPart::Bias;
  const TensorCut cut = cut_tensor(module, model_shard_.cuts[id], part,
                                   is_bias ? module.bias_shape() : module.weight_shape(), tensor_);
  if (cut.size() == 0) return;
  const Index bytes = float_bytes(DType::F32, cut.size());
  vector_bytes_ += bytes;
  const Buffer memory =
      pool_ ? buffers_.emplace_back(memories_.device.allocate(bytes)) : no_memory();
  const Matrix matrix = Matrix::dense(memory.get(), DType::F32, cut.row_count(), cut.col_count());
  (is_bias ? weights_[id].bias : weights_[id].weight) = {matrix};
  if (!pool_) return;

  std::optional<StoredTensor> whole = is_bias ? stored.bias : stored.weight;
  if (saved != nullptr && (is_bias ? saved->bias : saved->weight)) {
    whole = is_bias ? saved->bias : saved->weight;
  }
  std::vector<float> values(cut.size());
  cut.read(LazyTensor::of(*whole), 0, values);
  write_bytes(memories_.device, std::as_bytes(std::span(values)), matrix.data);
}

Index FrozenWeights::whole_bytes(const Bundle& bundle) {
  Index bytes = 0;
  for (const LocalMatrix& local : bundle.frozen) {
    bytes += local.matrix.is_whole_rows() ? local.matrix.unpacked_bytes() : local.matrix.bytes();
  }
  return bytes;
}

Matrix FrozenWeights::hold_whole(LocalMatrix& local) {
  FrozenMatrix& matrix = local.matrix;
  if (!pool_) return matrix.view(no_memory().get(), nullptr);
  if (matrix.is_whole_rows()) {
    return shared_.emplace_back(memories_.device, taken_.emplace_back(matrix.take(*pool_)).tensor)
        .matrix;
  }
  const Index code_bytes = round_up(matrix.rows() * matrix.row_bytes(0), sizeof(float));
  const Index bytes = code_bytes + matrix.rows() * matrix.row_bytes(1);
  const Buffer memory = buffers_.emplace_back(memories_.device.allocate(bytes));
  fill_from_host(memories_.device, memory.get(), bytes, [&](std::byte* codes) {
    for (int table = 0; table < matrix.tables(); ++table) {
      matrix.fill(table, {0, matrix.rows()}, codes + table * code_bytes, *pool_);
    }
  });
  return matrix.view(memory.get(), memory.get() + code_bytes);
}

void FrozenWeights::bind_matrices(Bundle& bundle, std::byte* address) {
  const ModelWeights& model = tensors_.model();
  for (auto next = bundle.frozen.begin(); next != bundle.frozen.end();) {
    const ModuleId id = next->module;
    std::vector<Parameter> parts;
    naming_module(model, id, [&] {
      for (; next != bundle.frozen.end() && next->module == id; ++next) {
        const auto& [codes, factors] = next->byte_offsets;
        const Matrix matrix = address == nullptr
                                  ? hold_whole(*next)
                                  : next->matrix.view(address + codes, address + factors);
        parts.push_back({next->transposed ? matrix.transposed() : matrix});
      }
    });
    if (parts.size() > 1 || model.modules()[id].experts > 0) {
      weights_.set_parts(id, std::move(parts));
      continue;
    }
    weights_[id].weight = parts[0];
    if (id == 0 && tensors_.ties_head()) {
      weights_[model.modules().size() - 1].weight = parts[0].transposed();
    }
  }
}

void FrozenWeights::read_shard(const Bundle& bundle, Range bytes, std::byte* to) {
  for (const LocalMatrix& local : bundle.frozen) {
    for (int table = 0; table < local.matrix.tables(); ++table) {
      const Index start = local.byte_offsets.at(table);
      const Index row_bytes = local.matrix.row_bytes(table);
      const Range own = overlap({start, local.matrix.rows() * row_bytes}, bytes);
      if (own.count == 0) continue;
      naming_module(tensors_.model(), local.module, [&] {
        local.matrix.fill(table, {(own.first - start) / row_bytes, own.count / row_bytes},
                          to + (own.first - bytes.first), *pool_);
      });
    }
  }
}

}  // namespace graft
