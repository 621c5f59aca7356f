#pragma once

#include <set>
#include <span>
#include <vector>

#include "adapters/adapter.h"
#include "adapters/factor_copy.h"
#include "backend/backend.h"
#include "base/function_ref.h"
#include "base/hash.h"
#include "graft/lora.h"
#include "ops/module.h"
#include "tensor/buffer.h"

namespace graft {

/// Where each module's factors lie within a slot.
class SlotLayout {
 public:
  /// `type` is F32 or BF16. `modules` must outlive it.
  SlotLayout(std::span<const ModuleSpec> modules, const std::set<ModuleId>& covered, Index max_rank,
             DType type);

  Index bytes() const { return bytes_; }
  Index max_rank() const { return max_rank_; }
  DType type() const { return type_; }
  std::span<const ModuleSpec> modules() const { return modules_; }
  bool covers(ModuleId id) const { return offsets_[id] >= 0; }

  /// A whole padded region of the slot at `slot`: [max_rank, in] or [out, max_rank], and for
  /// experts one below the other.
  Matrix region(std::byte* slot, ModuleId id, LoraAbKind kind) const;

  /// Throws InputError unless every pair has a place, and is finite in the slots' type. Gives the
  /// digest of the factors, their scales, and the modules that the adapter saves whole.
  Digest check(const AdapterData& adapter) const;

  /// Its two halves, for factors whose values are yet to come.
  using ChecksumOf = FunctionRef<Checksum(ModuleId, const StoredTensor& factor)>;
  Digest check_shapes(const AdapterData& adapter, ChecksumOf checksum_of) const;
  void check_finite(ModuleId id, const FactorPart& part) const;

 private:
  void check_fits(const LoraPair& pair) const;
  Matrix shape_of(ModuleId id, LoraAbKind kind) const;
  Index region_bytes(ModuleId id, LoraAbKind kind) const;

  std::span<const ModuleSpec> modules_;
  Index max_rank_;
  DType type_;
  /// Of each module's A, which its B follows. -1 for none.
  std::vector<Index> offsets_;
  Index bytes_ = 0;
};

/// Throws InputError, with the flags that would help, if that many slots exceed `available` bytes.
void check_pool_fits(const SlotLayout& layout, Index slots, Index available);

/// Equal slots in one allocation. Different threads may use different slots at once.
class SlotPool {
 public:
  /// For a `device` with a memory of its own, adapters land on the host and are then copied there.
  SlotPool(SlotLayout layout, Index slots, Backend* device = nullptr);

  const SlotLayout& layout() const { return layout_; }
  Index slots() const { return slots_; }
  Index bytes() const { return slots_ * layout_.bytes(); }
  /// On the host.
  std::byte* slot(Index index) const;

  /// Overwrites a slot with `adapter`, which has passed the layout's `check`, and whose factors are
  /// in the order of the model's files. Gives them by module, at their true ranks.
  std::vector<Lora> land(Index index, const AdapterData& adapter);

  /// Its steps. The first reads no values, and the second takes them in any parts.
  std::vector<Lora> begin_landing(Index index, const AdapterData& adapter);
  void land_part(Index index, const LoraPair& pair, LoraAbKind kind, const FactorPart& part) const;
  void end_landing(Index index) const;

 private:
  void clear_remains(Index index, const AdapterData& next);

  SlotLayout layout_;
  Index slots_;
  Buffer memory_;
  /// Both null on the CPU.
  Backend* device_;
  Buffer on_device_;
  /// For each slot that has been used, each module's rank in it.
  std::vector<std::vector<Index>> ranks_;
};

}  // namespace graft
