#include "export/merge.h"

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <mutex>
#include <span>

#include "backend/cpu/isa.h"
#include "tensor/matrix.h"

namespace graft {
namespace {

struct UpdateOperands {
  const float* left;
  const float* right;
  float* values;
  Index rows;
  Index cols;
  Index rank;
};

// The sums stay in registers, and join the weight once, so that it is rounded once.
template <Index Width>
[[gnu::always_inline]] inline Index add_columns(const UpdateOperands& update, Index first) {
  for (; first + Width <= update.cols; first += Width) {
    for (Index row = 0; row < update.rows; ++row) {
      std::array<float, Width> sums{};
      for (Index k = 0; k < update.rank; ++k) {
        const float factor = update.left[row * update.rank + k];
        const float* right = update.right + k * update.cols + first;
        for (Index i = 0; i < Width; ++i) sums[i] += factor * right[i];
      }
      float* values = update.values + row * update.cols + first;
      for (Index i = 0; i < Width; ++i) values[i] += sums[i];
    }
  }
  return first;
}

template <Index Width>
[[gnu::always_inline]] inline void add_all(const UpdateOperands& update) {
  add_columns<1>(update, add_columns<Width>(update, 0));
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void add_with_avx2(const UpdateOperands& update) { add_all<64>(update); }
#endif

// values[rows, cols] += left[rows, rank] * right[rank, cols], all row-major. Every instruction set
// gives the same bits, however the rows are cut.
void add_rank_update(std::span<const float> left, std::span<const float> right, Index rank,
                     std::span<float> values, [[maybe_unused]] Isa isa) {
  const Index cols = std::ssize(right) / rank;
  const UpdateOperands update{left.data(), right.data(), values.data(), std::ssize(left) / rank,
                              cols,        rank};
#ifdef __x86_64__
  if (uses_any(isa, kAvx2)) return add_with_avx2(update);
#endif
  add_all<32>(update);
}

// A pair, for a weight that is [out, in] or, if `transposed`, [in, out].
struct Update {
  const LoraPair* pair = nullptr;
  const ModuleSpec* module = nullptr;
  float scale = 0;
  bool transposed = false;
};

// Adds a pair to rows of its weight. A transposed weight takes the product's transpose, so the two
// factors change places.
class Merger {
 public:
  void add(const Update& update, Index first, std::span<float> values) {
    const Index rows = update.transposed ? update.module->in : update.module->out;
    const Index cols = update.transposed ? update.module->out : update.module->in;
    while (!values.empty()) {
      const Index count = std::min(rows - first % rows, std::ssize(values) / cols);
      add(update, first / rows, first % rows, count, values.first(count * cols));
      first += count;
      values = values.subspan(count * cols);
    }
  }

 private:
  using Factor = std::shared_ptr<const std::vector<float>>;

  struct Held {
    const LoraPair* pair = nullptr;
    Index expert = 0;
    Factor factor;
  };

  // Tensors are written one after another, but threads may be at several experts of one.
  static constexpr std::size_t kMaxHeld = 32;

  void add(const Update& update, Index expert, Index first, Index rows, std::span<float> values) {
    const LoraPair& pair = *update.pair;
    const Index rank = pair.rank();
    std::vector<float> left(rows * rank);
    if (update.transposed) {
      std::vector<float> part(rows);
      const StoredTensor a = pair.a.row_range(expert * rank, rank);
      for (Index k = 0; k < rank; ++k) {
        decode_values(a.type, a.matrix().at(k, first), part);
        for (Index row = 0; row < rows; ++row) left[row * rank + k] = part[row];
      }
    } else {
      pair.b.decode_rows(expert * update.module->out + first, left);
    }
    for (float& value : left) value *= update.scale;
    check_finite(left, *update.module);
    add_rank_update(left, *right_factor(update, expert), rank, values, isa_);
  }

  Factor right_factor(const Update& update, Index expert) {
    const LoraPair& pair = *update.pair;
    const std::scoped_lock lock(mutex_);
    if (!held_.empty() && held_.front().pair != &pair) held_.clear();
    const auto found = std::ranges::find(held_, expert, &Held::expert);
    if (found != held_.end()) return found->factor;
    const Index out = update.module->out;
    std::vector<float> factor =
        update.transposed
            ? LazyTensor::of(pair.b.row_range(expert * out, out)).transposed().to_f32()
            : pair.a.row_range(expert * pair.rank(), pair.rank()).to_f32();
    check_finite(factor, *update.module);
    if (held_.size() == kMaxHeld) held_.pop_front();
    held_.push_back({&pair, expert, std::make_shared<const std::vector<float>>(std::move(factor))});
    return held_.back().factor;
  }

  const Isa isa_ = best_isa();
  std::mutex mutex_;
  std::deque<Held> held_;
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

MergedModel::MergedModel(const ModelWeights& model, const AdapterData* adapter)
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
    const ModuleSpec& module = model.modules()[pair.module];
    LazyTensor& weight = merged[pair.module].weight;
    // Changed in the form that it is stored in, a weight that goes back to it is never transposed.
    const bool turned = weight.transpose != nullptr;
    const Update update{&pair, &module, adapter->scale(pair), module.stored_transposed != turned};
    const LazyTensor changed = (turned ? *weight.transpose : weight)
                                   .changed([merger, update](Index first, std::span<float> values) {
                                     merger->add(update, first, values);
                                   });
    weight = turned ? changed.transposed() : changed;
    changed_weights.insert(pair.module);
  }
}

}  // namespace graft
