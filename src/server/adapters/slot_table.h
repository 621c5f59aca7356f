#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensor/matrix.h"

namespace graft::server {

struct ServedAdapter;

/// What each slot is used for, and which one the next adapter gets. It does no locking.
///
/// Beside the pinned adapters' slots and `max_loras` others there is one more, so that a new
/// version can land while the old one serves.
class SlotTable {
 public:
  enum class State : std::uint8_t {
    Free,
    Loading,
    Serving,
    /// It takes no new requests, but those that began on it go on.
    Draining,
  };

  struct Slot {
    State state = State::Free;
    std::string name;
    std::shared_ptr<const ServedAdapter> adapter;
    bool pinned = false;
    /// Whether it is one of the `max_loras`.
    bool counts = false;
    /// Whether it drains only to make room, and so may serve again.
    bool gives_way = false;
    Index users = 0;
    std::uint64_t last_use = 0;
  };

  SlotTable(Index slots, Index max_loras) : slots_(slots), max_loras_(max_loras) {}

  std::span<const Slot> slots() const { return slots_; }
  Index evictions() const { return evictions_; }
  std::optional<Index> serving(std::string_view name) const;

  /// A slot to load `name` into, for which idle adapters give way, the least recently used first.
  /// Without one, a busy adapter starts to drain, so that no request waits for ever.
  std::optional<Index> claim(const std::string& name, bool pinned);
  /// Ends a load. The name's old version starts to drain. A null `adapter` frees the slot.
  void settle(Index index, std::shared_ptr<const ServedAdapter> adapter);
  /// For good, also if the adapter was only giving way.
  void retire(std::string_view name);
  /// Lets adapters that give way serve again: the one of that name, or all.
  void restore(std::optional<std::string_view> name = std::nullopt);

  void add_user(Index index);
  void remove_user(Index index);

 private:
  void drain(Index index);
  std::optional<Index> least_recent(bool idle_only, std::string_view spared) const;

  std::vector<Slot> slots_;
  Index max_loras_;
  std::uint64_t clock_ = 0;
  Index evictions_ = 0;
};

}  // namespace graft::server
