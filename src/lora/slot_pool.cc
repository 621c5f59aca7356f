#include "lora/slot_pool.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"

namespace graft {
namespace {

constexpr Index kAlignment = 64;

Index copies_of(const ModuleSpec& module) { return std::max<Index>(module.experts, 1); }

void add_factor(const StoredTensor& factor, const ModuleSpec& module, DType type, Sha256& hasher) {
  const std::vector<float> values = factor.to_f32();
  // The largest f32 values round to infinity in bf16.
  const float limit = type == DType::BF16 ? 0x1.ffp127F : INFINITY;
  if (!std::ranges::all_of(values, [limit](float value) { return std::abs(value) < limit; })) {
    fail_input("the adapter's values for '{}' are not all finite in {}; train it again",
               module.name, dtype_name(type));
  }
  hasher.add(std::as_bytes(std::span(values)));
}

// Each row of `factor` lands at the start of a row of `region`, which is zero.
void land_factor(const StoredTensor& factor, LoraAbKind kind, const ModuleSpec& module,
                 const Matrix& region) {
  const std::vector<float> values = factor.to_f32();
  const Index copies = copies_of(module);
  const Index run = kind == LoraAbKind::A ? std::ssize(values) / copies : factor.row_length();
  const Index stride = kind == LoraAbKind::A ? region.size() / copies : region.cols;
  for (Index i = 0; i * run < std::ssize(values); ++i) {
    encode_values(region.type, std::span(values).subspan(i * run, run),
                  region.data + float_bytes(region.type, i * stride));
  }
}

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
    fail_input("--max-lora-rank must be from 1 to {}", kMaxLoraRank);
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
    fail_input("the adapter has rank {} on '{}', above the limit of {}; raise --max-lora-rank",
               pair.rank(), name, max_rank_);
  }
  if (!covers(pair.module)) {
    fail_input("the adapter targets '{}', which the slots do not cover; add it to --lora-targets",
               name);
  }
}

Digest SlotLayout::check(const AdapterData& adapter) const {
  Sha256 hasher;
  for (const LoraPair& pair : adapter.pairs) {
    check_fits(pair);
    hasher.add_value(pair.module);
    hasher.add_value(pair.rank());
    hasher.add_value(adapter.scale(pair));
    add_factor(pair.a, modules_[pair.module], type_, hasher);
    add_factor(pair.b, modules_[pair.module], type_, hasher);
  }
  for (const SavedModule& saved : adapter.saved) add_saved_module(saved, hasher);
  return hasher.finish();
}

void check_pool_fits(const SlotLayout& layout, Index slots, Index available) {
  if (slots < 0) fail_input("a pool cannot have {} slots", slots);
  if (slots <= std::max<Index>(available, 0) / layout.bytes()) return;
  fail_input(
      "{} adapter slots of {} each do not fit in the {} that is left; lower --max-loras or "
      "--max-lora-rank, or name fewer --lora-targets",
      slots, format_bytes_rounded_up(layout.bytes()), format_bytes(std::max<Index>(available, 0)));
}

SlotPool::SlotPool(SlotLayout layout, Index slots)
    : layout_(std::move(layout)), slots_(slots), memory_(allocate_host(bytes())) {}

std::byte* SlotPool::slot(Index index) const {
  if (index < 0 || index >= slots_) fail_input("there is no slot {} among {}", index, slots_);
  return memory_.get() + index * layout_.bytes();
}

std::vector<Lora> SlotPool::land(Index index, const AdapterData& adapter) {
  std::byte* memory = slot(index);
  std::memset(memory, 0, layout_.bytes());
  std::vector<Lora> loras(layout_.modules().size());
  for (const LoraPair& pair : adapter.pairs) {
    const ModuleSpec& module = layout_.modules()[pair.module];
    const Matrix a = layout_.region(memory, pair.module, LoraAbKind::A);
    const Matrix b = layout_.region(memory, pair.module, LoraAbKind::B);
    land_factor(pair.a, LoraAbKind::A, module, a);
    land_factor(pair.b, LoraAbKind::B, module, b);
    loras[pair.module] = {{module.experts > 0 ? a : a.row_range(0, pair.rank())},
                          {b.col_range(0, pair.rank())},
                          adapter.scale(pair)};
  }
  return loras;
}

}  // namespace graft
