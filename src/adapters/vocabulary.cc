#include "adapters/vocabulary.h"

#include <algorithm>
#include <cmath>

#include "weights/lazy_module.h"

namespace graft {
namespace {

// A server's slots have this rank by default.
constexpr Index kMaxRowsInPair = 64;
// What selects a token in such a pair. In further training it keeps the head's rows, which learn at
// kTokenRowRate, and the embedding's within a factor of eight of the run's rate.
constexpr float kSelector = 0.125F;

const StoredTensor* saved_weight(const AdapterData& adapter, ModuleId id) {
  const auto saved = std::ranges::find(adapter.saved, id, &SavedModule::module);
  return saved != adapter.saved.end() && saved->weight ? &*saved->weight : nullptr;
}

bool resizes(const AdapterData& adapter, const ModelWeights& model) {
  const StoredTensor* embedding = saved_weight(adapter, 0);
  return embedding != nullptr && embedding->row_count() != model.spec().vocabulary;
}

SavedModule& saved_entry(AdapterData& adapter, ModuleId id) {
  const auto place = std::ranges::lower_bound(adapter.saved, id, {}, &SavedModule::module);
  if (place != adapter.saved.end() && place->module == id) return *place;
  return *adapter.saved.insert(place, {.module = id});
}

// An outline's tensors have no values, which then count as zero.
void decode_if_present(const LazyTensor& tensor, Index first, std::span<float> values) {
  if (tensor.stored == nullptr || !tensor.stored->bytes.empty()) tensor.decode(first, values);
}

}  // namespace

ModelWeights model_for(const AdapterData* adapter, const ModelWeights& model) {
  if (adapter == nullptr || !resizes(*adapter, model)) return model;
  return model.with_vocabulary(*saved_weight(*adapter, 0),
                               *saved_weight(*adapter, model.modules().size() - 1),
                               adapter->storage);
}

AdapterData with_resized_ends_merged(AdapterData adapter, const ModelWeights& model) {
  if (!resizes(adapter, model)) return adapter;
  const auto store = std::make_shared<FactorStore>(adapter.storage);
  const auto is_end = [&](const LoraPair& pair) {
    return pair.module == 0 || pair.module == model.modules().size() - 1;
  };
  for (const LoraPair& pair : adapter.pairs) {
    if (!is_end(pair)) continue;
    const bool turned = pair.module == 0;
    const auto factor = [&](const StoredTensor& of_head, const StoredTensor& of_embedding) {
      return turned ? LazyTensor::of(of_embedding).transposed().to_f32() : of_head.to_f32();
    };
    const std::vector<float> by_token = factor(pair.b, pair.a);
    const std::vector<float> by_column = factor(pair.a, pair.b);
    std::optional<StoredTensor>& weight = saved_entry(adapter, pair.module).weight;
    const Index width = weight.value().row_length();
    const Index rank = pair.rank();
    const std::span<float> values = store->zeros(element_count(weight->shape));
    weight->decode_rows(0, values);
    for (Index i = 0; i < std::ssize(by_token); ++i) {
      const float scale = adapter.scale(pair) * by_token[i];
      const std::span<float> row = values.subspan(i / rank * width, width);
      const std::span<const float> update = std::span(by_column).subspan(i % rank * width, width);
      for (Index col = 0; scale != 0 && col < width; ++col) row[col] += scale * update[col];
    }
    weight = StoredTensor::of(values, weight->shape);
  }
  std::erase_if(adapter.pairs, is_end);
  adapter.storage = store;
  return adapter;
}

StoredTensor resized_rows(const ModelWeights& model, ModuleId module, Index rows,
                          FactorStore& store) {
  const LazyTensor weight = lazy_module(model.tensors(module)).weight;
  const Index width = weight.cols();
  const Index kept = std::min(rows, weight.rows());
  const std::span<float> values = store.zeros(rows * width);
  decode_if_present(weight, 0, values.first(kept * width));
  std::vector<double> sums(width);
  for (Index row = 0; row < rows; ++row) {
    for (Index col = 0; col < width; ++col) {
      float& value = values[row * width + col];
      if (row < kept) {
        sums[col] += value;
      } else {
        value = static_cast<float>(sums[col] / static_cast<double>(kept));
      }
    }
  }
  return StoredTensor::of(values, {rows, width});
}

void replace_rows(AdapterData& adapter, const ReplacedRows& rows, const ModelWeights& model,
                  FactorStore& store) {
  const StoredTensor* copy = saved_weight(adapter, rows.module);
  const LazyTensor base =
      copy != nullptr ? LazyTensor::of(*copy) : lazy_module(model.tensors(rows.module)).weight;
  const Index count = std::ssize(rows.tokens);
  const Index width = base.cols();
  if (count > kMaxRowsInPair) {
    const std::span<float> values = store.zeros(base.rows() * width);
    decode_if_present(base, 0, values);
    for (Index i = 0; i < count; ++i) {
      rows.values.decode_rows(i, values.subspan(rows.tokens[i] * width, width));
    }
    SavedModule& saved = saved_entry(adapter, rows.module);
    saved.weight = StoredTensor::of(values, base.shape);
    saved.trained = true;
    return;
  }

  const bool turned = model.modules()[rows.module].kind == ModuleKind::Embedding;
  const std::span<float> selectors = store.zeros(base.rows() * count);
  const std::span<float> updates = store.zeros(count * width);
  std::vector<float> before(width);
  std::vector<float> after(width);
  for (Index i = 0; i < count; ++i) {
    const Index token = rows.tokens[i];
    selectors[turned ? i * base.rows() + token : token * count + i] = kSelector;
    decode_if_present(base, token, before);
    rows.values.decode_rows(i, after);
    for (Index col = 0; col < width; ++col) {
      updates[turned ? col * count + i : i * width + col] = (after[col] - before[col]) / kSelector;
    }
  }
  const auto rank = static_cast<double>(count);
  LoraPair pair{rows.module, StoredTensor::of(updates, {count, width}),
                StoredTensor::of(selectors, {base.rows(), count}),
                adapter.rslora ? std::sqrt(rank) : rank};
  if (turned) {
    pair.a = StoredTensor::of(selectors, {count, base.rows()});
    pair.b = StoredTensor::of(updates, {width, count});
  }
  adapter.pairs.insert(std::ranges::lower_bound(adapter.pairs, rows.module, {}, &LoraPair::module),
                       pair);
}

}  // namespace graft
