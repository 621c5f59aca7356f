#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graft/model.h"
#include "graft/options.h"

namespace graft {

/// The half of a LoRA pair, which decides how it lands in a slot. What it does not fill is zero.
enum class LoraAbKind {
  /// `[r, in]`, copied contiguously into the head of its `[max_rank, in]` region.
  A,
  /// `[out, r]`, repacked row by row from stride `r` to stride `max_rank`.
  B,
};

/// What each slot has room for.
struct LoraSlotOptions {
  std::int64_t max_rank = 64;
  /// transformers' module names, "all-linear", "experts" or "router".
  std::vector<std::string> targets = {"all-linear"};
};

/// One allocation of equal slots, each of which holds an adapter's factors as a server's do: in
/// bf16, rounded to nearest even, or in f32 under `Precision::F32`.
class LoraSlotPool {
 public:
  /// Throws InputError if the pool is larger than the free memory.
  LoraSlotPool(const Model& model, std::int64_t slots, const LoraSlotOptions& options = {},
               Precision precision = Precision::Auto);
  LoraSlotPool(LoraSlotPool&& other) noexcept;
  LoraSlotPool& operator=(LoraSlotPool&& other) noexcept;
  ~LoraSlotPool();

  std::int64_t slots() const;
  std::int64_t bytes() const;

  /// Replaces what the slot holds. Whole saved modules do not land. Throws InputError for an
  /// adapter of another model, a rank above the limit, a target that is not covered, or a value
  /// that is not finite.
  void load(std::int64_t slot, const Adapter& adapter);

  /// A slot's regions follow one another in the order of the model's modules, A before B, each at a
  /// multiple of 64 bytes. 64 bytes of zeros end it.
  std::span<const std::byte> slot_bytes(std::int64_t slot) const;

  /// The padded region of a module, named in full as in transformers. Experts' lie one after
  /// another. Rows and columns are in the order of the model's own files.
  std::span<const std::byte> region(std::int64_t slot, std::string_view module,
                                    LoraAbKind kind) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace graft
