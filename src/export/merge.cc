#include "export/merge.h"

#include <algorithm>
#include <memory>
#include <mutex>

#include "export/rank_update.h"

namespace graft {
namespace {

// Adds a pair to rows of its weight. A weight that is stored [in, out] takes the product's
// transpose, so the two factors change places.
class Merger {
 public:
  void add(const LoraPair& pair, float scale, const ModuleSpec& module, Index first,
           std::span<float> values) {
    const Index rank = pair.rank();
    const Index rows = std::ssize(values) / (module.stored_transposed ? module.out : module.in);
    std::vector<float> left(rows * rank);
    if (module.stored_transposed) {
      std::vector<float> part(rows);
      for (Index k = 0; k < rank; ++k) {
        decode_values(pair.a.type, pair.a.matrix().at(k, first), part);
        for (Index row = 0; row < rows; ++row) left[row * rank + k] = part[row];
      }
    } else {
      pair.b.decode_rows(first, left);
    }
    for (float& value : left) value *= scale;
    check_finite(left, module);
    add_rank_update(left, *right_factor(pair, module), rank, values, isa_);
  }

 private:
  // Tensors are written one after another, so one factor in f32 at a time is enough.
  std::shared_ptr<const std::vector<float>> right_factor(const LoraPair& pair,
                                                         const ModuleSpec& module) {
    const std::scoped_lock lock(mutex_);
    if (&pair != held_pair_) {
      std::vector<float> factor =
          module.stored_transposed ? LazyTensor::of(pair.b).transposed().to_f32() : pair.a.to_f32();
      check_finite(factor, module);
      held_factor_ = std::make_shared<const std::vector<float>>(std::move(factor));
      held_pair_ = &pair;
    }
    return held_factor_;
  }

  const Isa isa_ = best_isa();
  std::mutex mutex_;
  const LoraPair* held_pair_ = nullptr;
  std::shared_ptr<const std::vector<float>> held_factor_;
};

template <class Entry>
const Entry* entry_for(const std::vector<Entry>& entries, ModuleId module) {
  const auto found = std::ranges::find(entries, module, &Entry::module);
  return found == entries.end() ? nullptr : &*found;
}

bool treats_alike(const AdapterData& adapter, ModuleId embedding, ModuleId head) {
  const auto weight = [&](ModuleId id) {
    const SavedModule* saved = entry_for(adapter.saved, id);
    return saved != nullptr ? saved->weight : std::nullopt;
  };
  const std::optional<StoredTensor> input = weight(embedding);
  const std::optional<StoredTensor> output = weight(head);
  if (input && output ? !same_values(*input, *output) : input || output) return false;
  const LoraPair* first = entry_for(adapter.pairs, embedding);
  const LoraPair* last = entry_for(adapter.pairs, head);
  if (first == nullptr || last == nullptr) return first == last;
  return adapter.scale(*first) == adapter.scale(*last) && mirror_each_other(*first, *last);
}

LazyTensor checked(const StoredTensor& tensor, const ModuleSpec& module) {
  return LazyTensor::of(tensor).changed(
      [&module](Index /*first*/, std::span<float> values) { check_finite(values, module); });
}

}  // namespace

MergedModel::MergedModel(const Checkpoint& model, const AdapterData* adapter)
    : base(lazy_modules(model)), merged(base), tied(model.spec().tied_head) {
  if (adapter == nullptr) return;
  tied = tied && treats_alike(*adapter, 0, base.size() - 1);
  for (const SavedModule& saved : adapter->saved) {
    const ModuleSpec& module = model.modules()[saved.module];
    if (saved.weight) merged[saved.module].weight = checked(*saved.weight, module);
    if (saved.bias) merged[saved.module].bias = checked(*saved.bias, module);
    if (saved.weight) changed_weights.insert(saved.module);
    if (saved.bias) changed_biases.insert(saved.module);
  }
  const auto merger = std::make_shared<Merger>();
  for (const LoraPair& pair : adapter->pairs) {
    LazyTensor& weight = merged[pair.module].weight;
    weight = weight.changed(
        [merger, &pair, scale = adapter->scale(pair), &module = model.modules()[pair.module]](
            Index first, std::span<float> values) {
          merger->add(pair, scale, module, first, values);
        });
    changed_weights.insert(pair.module);
  }
}

}  // namespace graft
