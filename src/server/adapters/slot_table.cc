#include "server/adapters/slot_table.h"

#include <algorithm>

namespace graft::server {

std::optional<Index> SlotTable::serving(std::string_view name) const {
  const auto found = std::ranges::find_if(slots_, [name](const Slot& slot) {
    return slot.state == State::Serving && slot.name == name;
  });
  return found != slots_.end() ? std::optional(found - slots_.begin()) : std::nullopt;
}

std::optional<Index> SlotTable::least_recent(bool idle_only, std::string_view spared) const {
  std::optional<Index> oldest;
  for (Index index = 0; index < std::ssize(slots_); ++index) {
    const Slot& slot = slots_[index];
    if (slot.state != State::Serving || slot.pinned || slot.name == spared) continue;
    if (idle_only && slot.users > 0) continue;
    if (!oldest || slot.last_use < slots_[*oldest].last_use) oldest = index;
  }
  return oldest;
}

std::optional<Index> SlotTable::claim(const std::string& name, bool pinned) {
  const bool counts = !pinned && !serving(name);
  while (true) {
    const auto free = std::ranges::find(slots_, State::Free, &Slot::state);
    if (free != slots_.end() &&
        (!counts || std::ranges::count_if(slots_, &Slot::counts) < max_loras_)) {
      *free = {.state = State::Loading, .name = name, .pinned = pinned, .counts = counts};
      return free - slots_.begin();
    }
    const std::optional<Index> idle = least_recent(true, name);
    if (!idle) break;
    drain(*idle);
    ++evictions_;
  }
  const auto will_make_room = [](const Slot& slot) {
    return slot.state == State::Draining && slot.counts;
  };
  const bool is_full = std::ranges::count_if(slots_, &Slot::counts) >= max_loras_;
  if (counts && is_full && std::ranges::none_of(slots_, will_make_room)) {
    if (const std::optional<Index> busy = least_recent(false, name)) {
      drain(*busy);
      slots_[*busy].gives_way = true;
    }
  }
  return std::nullopt;
}

void SlotTable::settle(Index index, std::shared_ptr<const ServedAdapter> adapter) {
  Slot& slot = slots_[index];
  if (!adapter) {
    slot = {};
    return;
  }
  if (const std::optional<Index> old = serving(slot.name)) {
    slots_[*old].counts = false;
    drain(*old);
  }
  slot.state = State::Serving;
  slot.adapter = std::move(adapter);
  slot.counts = !slot.pinned;
  slot.last_use = ++clock_;
}

void SlotTable::retire(std::string_view name) {
  restore(name);
  if (const std::optional<Index> index = serving(name)) drain(*index);
}

void SlotTable::restore(std::optional<std::string_view> name) {
  for (Slot& slot : slots_) {
    if (!slot.gives_way || (name && slot.name != *name)) continue;
    slot.state = State::Serving;
    slot.gives_way = false;
  }
}

void SlotTable::drain(Index index) {
  Slot& slot = slots_[index];
  slot.state = State::Draining;
  if (slot.users == 0) slot = {};
}

void SlotTable::add_user(Index index) {
  ++slots_[index].users;
  slots_[index].last_use = ++clock_;
}

void SlotTable::remove_user(Index index) {
  Slot& slot = slots_[index];
  slot.last_use = ++clock_;
  if (--slot.users > 0 || slot.state != State::Draining) return;
  if (slot.gives_way) ++evictions_;
  slot = {};
}

}  // namespace graft::server
