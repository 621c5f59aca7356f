#include "grammar/matcher.h"

#include <algorithm>
#include <set>
#include <utility>

#include "platform/error.h"

namespace graft::grammar {
namespace {

constexpr std::size_t kMaxCachedBytes = std::size_t{4} << 20;
constexpr std::size_t kMaxNeededBytes = std::size_t{32} << 20;
constexpr std::size_t kBytesOfMapEntry = 96;
constexpr std::size_t kStepsOfState = 64;
constexpr std::size_t kStepsOfItem = 2;
constexpr std::size_t kReadersPerStep = 8;

}  // namespace

/// Follows items into the rules that they call and back to their callers, without reading a byte.
class Matcher::Closure {
 public:
  Closure(Matcher& matcher, std::vector<Item> items)
      : matcher_(matcher), agenda_(std::move(items)) {
    std::set<Item> seen;
    while (!agenda_.empty()) {
      matcher_.budget_.spend(kStepsOfItem);
      const Item item = agenda_.back();
      agenda_.pop_back();
      if (seen.insert(item).second) visit(item);
    }
  }

  Readers readers;
  Context calls;

 private:
  void visit(const Item& item) {
    const Rule& rule = *item.rule;
    const std::uint32_t at = item.cursor.at;
    switch (rule.kind) {
      case Rule::Kind::Literal:
        return at == rule.text.size() ? complete(item) : readers.items.push_back(item);
      case Rule::Kind::Terminal:
        if (rule.terminal.may_end(item.cursor)) complete(item);
        if (rule.terminal.may_go_on(item.cursor)) readers.items.push_back(item);
        return;
      case Rule::Kind::Sequence:
        return at == rule.parts.size() ? complete(item) : call(item, *rule.parts[at], at + 1);
      case Rule::Kind::Choice:
        if (at == 1) return complete(item);
        for (const Rule* option : rule.parts) call(item, *option, 1);
        return;
      case Rule::Kind::Repeat: {
        const bool has_enough = at >= rule.min || rule.may_be_empty;
        if (has_enough) complete(item);
        const bool counts = !has_enough || rule.max != kUnbounded;
        if (at < rule.max) call(item, *rule.parts[0], counts ? at + 1 : at);
      }
    }
  }

  void call(Item caller, const Rule& callee, std::uint32_t resume_at) {
    if (!callee.is_possible) return;
    caller.cursor.at = resume_at;
    calls.push_back({&callee, caller});
    agenda_.push_back({&callee});
    // A repeat gains nothing from an empty turn, and could take billions of them.
    if (callee.may_be_empty && caller.rule->kind != Rule::Kind::Repeat) agenda_.push_back(caller);
  }

  void complete(const Item& item) {
    readers.is_complete |= item.origin == kOutside;
    // `call` has already stepped over a rule that matched nothing.
    if (item.origin >= kOutside) return;
    const Context& context = *matcher_.contexts_[item.origin];
    for (const Call& waiting : std::ranges::equal_range(context, item.rule, {}, &Call::callee)) {
      agenda_.push_back(waiting.resumed);
      if (waiting.resumed.origin == kHere) agenda_.back().origin = item.origin;
    }
  }

  Matcher& matcher_;
  std::vector<Item> agenda_;
};

Matcher::Matcher(const Rule& root) {
  add_state({});
  if (root.is_possible) current_ = close({{&root, kOutside}});
}

void Matcher::advance(std::string_view bytes) {
  budget_ = {};
  for (const char byte : bytes) {
    current_ = next(current_, static_cast<std::uint8_t>(byte));
    if (held_bytes_ > 2 * needed_bytes_ + kMaxCachedBytes) forget_all_but_current();
  }
}

std::optional<std::uint32_t> Matcher::free_room(State state, std::uint32_t enough) const {
  const std::vector<Item>& items = states_[state]->items;
  for (const Item& item : items) {
    if (item.rule->kind != Rule::Kind::Terminal) continue;
    const std::optional<std::uint32_t> room = item.rule->terminal.free_room(item.cursor);
    if (room && (*room >= enough || items.size() == 1)) return std::min(*room, enough);
  }
  return std::nullopt;
}

Matcher::State Matcher::learn(State state, std::uint8_t byte) {
  budget_.spend(1 + states_[state]->items.size() / kReadersPerStep);
  std::vector<Item> moved;
  for (const auto& [rule, origin, cursor] : states_[state]->items) {
    if (rule->kind == Rule::Kind::Terminal) {
      if (const auto after = rule->terminal.step(cursor, byte)) {
        moved.push_back({rule, origin, *after});
      }
    } else if (rule->text[cursor.at] == static_cast<char>(byte)) {
      moved.push_back({rule, origin, {.at = cursor.at + 1}});
    }
  }
  const State target = moved.empty() ? kDead : close(std::move(moved));
  return table_[state * kBytes + byte] = target;
}

Matcher::State Matcher::close(std::vector<Item> items) {
  Closure closure(*this, std::move(items));
  if (!closure.calls.empty()) {
    const std::uint32_t here = add_context(std::move(closure.calls));
    for (Item& item : closure.readers.items) {
      if (item.origin == kHere) item.origin = here;
    }
  }
  return add_state(std::move(closure.readers));
}

Matcher::State Matcher::add_state(Readers readers) {
  std::sort(readers.items.begin(), readers.items.end());
  readers.items.erase(std::unique(readers.items.begin(), readers.items.end()), readers.items.end());
  const auto [entry, is_new] = state_numbers_.try_emplace(std::move(readers), states_.size());
  if (is_new) {
    states_.push_back(&entry->first);
    table_.resize(table_.size() + kBytes, kUnknown);
    held_bytes_ +=
        kBytesOfMapEntry + kBytes * sizeof(State) + entry->first.items.capacity() * sizeof(Item);
    budget_.spend(kStepsOfState);
  }
  return entry->second;
}

std::uint32_t Matcher::add_context(Context context) {
  std::sort(context.begin(), context.end());
  const auto [entry, is_new] = context_numbers_.try_emplace(std::move(context), contexts_.size());
  if (is_new) {
    contexts_.push_back(&entry->first);
    held_bytes_ += kBytesOfMapEntry + entry->first.capacity() * sizeof(Call);
  }
  return entry->second;
}

void Matcher::forget_all_but_current() {
  Readers readers = *states_[current_];
  const auto owner = std::exchange(context_numbers_, {});
  const std::vector<const Context*> old = std::exchange(contexts_, {});
  state_numbers_.clear();
  states_.clear();
  table_.clear();
  held_bytes_ = 0;
  ++generation_;

  // A context refers only to earlier ones, so one pass finds those in use and one renumbers them.
  std::vector<bool> is_used(old.size());
  const auto mark = [&](const Item& item) {
    if (item.origin < kOutside) is_used[item.origin] = true;
  };
  std::ranges::for_each(readers.items, mark);
  for (std::size_t i = old.size(); i-- > 0;) {
    if (is_used[i]) std::ranges::for_each(*old[i], mark, &Call::resumed);
  }
  std::vector<std::uint32_t> numbers(old.size());
  const auto renumber = [&](Item& item) {
    if (item.origin < kOutside) item.origin = numbers[item.origin];
  };
  for (std::size_t i = 0; i < old.size(); ++i) {
    if (!is_used[i]) continue;
    Context context = *old[i];
    std::ranges::for_each(context, renumber, &Call::resumed);
    numbers[i] = add_context(std::move(context));
  }
  std::ranges::for_each(readers.items, renumber);
  add_state({});
  current_ = add_state(std::move(readers));

  needed_bytes_ = held_bytes_;
  if (needed_bytes_ > kMaxNeededBytes) {
    fail_input("the answer is nested too deeply: following its grammar takes over {} MiB",
               kMaxNeededBytes >> 20);
  }
}

}  // namespace graft::grammar
