#include "adapters/slot_pool.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/transfers.h"
#include "base/units.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr Index kAlignment = 64;

Index copies_of(const ModuleSpec& module) { return std::max<Index>(module.experts, 1); }

void add_saved_module(const SavedModule& saved, Sha256& hasher) {
  hasher.add_value(saved.module);
  for (const std::optional<StoredTensor>* tensor : {&saved.weight, &saved.bias}) {
    hasher.add_value(tensor->has_value());
    if (!*tensor) continue;
    hasher.add_value((*tensor)->type);
    hasher.add((*tensor)->bytes);
  }
}

}  // namespace

SlotLayout::SlotLayout(std::span<const ModuleSpec> modules, const std::set<ModuleId>& covered,
                       Index max_rank, DType type)
    : modules_(modules), max_rank_(max_rank), type_(type), offsets_(modules.size(), -1) {
  if (max_rank < 1 || max_rank > kMaxLoraRank) {
    fail_input("@max-lora-rank must be from 1 to {}", kMaxLoraRank);
  }
  for (const ModuleId id : covered) {
    offsets_[id] = bytes_;
    bytes_ += region_bytes(id, LoraAbKind::A) + region_bytes(id, LoraAbKind::B);
  }
  // Kernels read whole vectors of B's last row.
  bytes_ += kAlignment;
}

Matrix SlotLayout::shape_of(ModuleId id, LoraAbKind kind) const {
  const ModuleSpec& module = modules_[id];
  return kind == LoraAbKind::A
             ? Matrix::dense(nullptr, type_, copies_of(module) * max_rank_, module.in)
             : Matrix::dense(nullptr, type_, copies_of(module) * module.out, max_rank_);
}

Index SlotLayout::region_bytes(ModuleId id, LoraAbKind kind) const {
  return round_up(float_bytes(type_, shape_of(id, kind).size()), kAlignment);
}

Matrix SlotLayout::region(std::byte* slot, ModuleId id, LoraAbKind kind) const {
  ensure(covers(id), "a slot to cover the module");
  Matrix region = shape_of(id, kind);
  region.data = slot + offsets_[id] + (kind == LoraAbKind::B ? region_bytes(id, LoraAbKind::A) : 0);
  return region;
}

void SlotLayout::check_fits(const LoraPair& pair) const {
  const std::string& name = modules_[pair.module].name;
  if (pair.rank() > max_rank_) {
    fail_input("the adapter has rank {} on '{}', above the limit of {}; raise @max-lora-rank",
               pair.rank(), name, max_rank_);
  }
  if (pair.a.row_length() != modules_[pair.module].in ||
      pair.b.shape.end()[-2] != modules_[pair.module].out) {
    fail_input("the adapter resizes '{}', so its pair there fits no slot", name);
  }
  if (!covers(pair.module)) {
    fail_input("the adapter targets '{}', which the slots do not cover; add it to @lora-targets",
               name);
  }
}

void SlotLayout::check_finite(ModuleId id, const FactorPart& part) const {
  // The largest f32 values round to infinity in bf16.
  if (largest_magnitude(part) < (type_ == DType::BF16 ? 0x1.ffp127F : INFINITY)) return;
  fail_input("the adapter's values for '{}' are not all finite in {}; train it again",
             modules_[id].name, dtype_name(type_));
}

Digest SlotLayout::check(const AdapterData& adapter) const {
  Checksummer checksummer;
  return check_shapes(adapter, [&](ModuleId id, const StoredTensor& factor) {
    check_finite(id, {factor.type, factor.bytes});
    checksummer.add(factor.bytes);
    return checksummer.finish();
  });
}

Digest SlotLayout::check_shapes(const AdapterData& adapter, ChecksumOf checksum_of) const {
  Sha256 hasher;
  for (const LoraPair& pair : adapter.pairs) {
    check_fits(pair);
    hasher.add_value(pair.module);
    hasher.add_value(pair.rank());
    hasher.add_value(adapter.scale(pair));
    for (const StoredTensor* factor : {&pair.a, &pair.b}) {
      hasher.add_value(factor->type);
      hasher.add_value(checksum_of(pair.module, *factor));
    }
  }
  for (const SavedModule& saved : adapter.saved) add_saved_module(saved, hasher);
  return hasher.finish();
}

void check_pool_fits(const SlotLayout& layout, Index slots, Index available) {
  if (slots < 0) fail_input("a pool cannot have {} slots", slots);
  if (slots <= std::max<Index>(available, 0) / layout.bytes()) return;
  fail_input(
      "{} adapter slots of {} each do not fit in the {} that is left; lower @max-loras or "
      "@max-lora-rank, or name fewer @lora-targets",
      slots, format_bytes_rounded_up(layout.bytes()), format_bytes(std::max<Index>(available, 0)));
}

SlotPool::SlotPool(SlotLayout layout, Index slots, Backend* device)
    : layout_(std::move(layout)),
      slots_(slots),
      memory_(allocate_host(bytes())),
      device_(device != nullptr && device->caps().has_own_memory ? device : nullptr),
      on_device_(device_ != nullptr ? device_->allocate(bytes()) : nullptr),
      ranks_(slots) {}

std::byte* SlotPool::slot(Index index) const {
  if (index < 0 || index >= slots_) fail_input("there is no slot {} among {}", index, slots_);
  return memory_.get() + index * layout_.bytes();
}

// Factors of the same rank or a higher one overwrite all that is not zero.
void SlotPool::clear_remains(Index index, const AdapterData& next) {
  std::vector<Index> ranks(layout_.modules().size());
  for (const LoraPair& pair : next.pairs) ranks[pair.module] = pair.rank();
  for (ModuleId id = 0; id < ranks_[index].size(); ++id) {
    if (ranks_[index][id] <= ranks[id]) continue;
    for (const LoraAbKind kind : {LoraAbKind::A, LoraAbKind::B}) {
      const Matrix region = layout_.region(slot(index), id, kind);
      std::memset(region.data, 0, float_bytes(region.type, region.size()));
    }
  }
  ranks_[index] = std::move(ranks);
}

std::vector<Lora> SlotPool::begin_landing(Index index, const AdapterData& adapter) {
  std::byte* memory = slot(index);
  if (device_ != nullptr) memory = on_device_.get() + index * layout_.bytes();
  clear_remains(index, adapter);
  std::vector<Lora> loras(layout_.modules().size());
  for (const LoraPair& pair : adapter.pairs) {
    const ModuleSpec& module = layout_.modules()[pair.module];
    const Matrix a = layout_.region(memory, pair.module, LoraAbKind::A);
    const Matrix b = layout_.region(memory, pair.module, LoraAbKind::B);
    loras[pair.module] = {{module.experts > 0 ? a : a.row_range(0, pair.rank())},
                          {b.col_range(0, pair.rank())},
                          adapter.scale(pair),
                          true};
  }
  return loras;
}

void SlotPool::land_part(Index index, const LoraPair& pair, LoraAbKind kind,
                         const FactorPart& part) const {
  const ModuleSpec& module = layout_.modules()[pair.module];
  const Index row = kind == LoraAbKind::A ? module.in : 1;
  copy_to_runs(part, {layout_.region(slot(index), pair.module, kind).data, layout_.type(),
                      pair.rank() * row, layout_.max_rank() * row});
}

void SlotPool::end_landing(Index index) const {
  if (device_ == nullptr) return;
  write_bytes(*device_, {slot(index), static_cast<std::size_t>(layout_.bytes())},
              on_device_.get() + index * layout_.bytes());
}

std::vector<Lora> SlotPool::land(Index index, const AdapterData& adapter) {
  std::vector<Lora> loras = begin_landing(index, adapter);
  for (const LoraPair& pair : adapter.pairs) {
    land_part(index, pair, LoraAbKind::A, {pair.a.type, pair.a.bytes});
    land_part(index, pair, LoraAbKind::B, {pair.b.type, pair.b.bytes});
  }
  end_landing(index);
  return loras;
}

}  // namespace graft
