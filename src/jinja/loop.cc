#include "jinja/loop.h"

#include <cstdint>

#include "jinja/operators.h"
#include "jinja/sandbox.h"
#include "platform/error.h"

namespace graft::jinja {

void Loop::start(Sandbox& sandbox, Values items, const Filter* filter, const Origin& origin) {
  origin_ = origin;
  filter_ = filter;
  if (filter == nullptr) {
    known_ = items;
  } else {
    unread_ = items;
    kept_ = sandbox.allocate<Value>(items.size());
  }
}

bool Loop::has(std::size_t count) {
  while (known_.size() < count && !unread_.empty()) {
    const Value item = unread_.front();
    unread_ = unread_.subspan(1);
    if (!(*filter_)(item)) continue;
    kept_[known_.size()] = item;
    known_ = kept_.first(known_.size() + 1);
  }
  return known_.size() >= count;
}

std::optional<Value> Loop::next() {
  if (!has(index_ + 1)) return std::nullopt;
  return known_[index_++];
}

std::size_t Loop::length() {
  has(SIZE_MAX);
  return known_.size();
}

Value Loop::attribute(std::string_view name) {
  if (name == "index0") return Value::natural(index_ - 1);
  if (name == "index") return Value::natural(index_);
  if (name == "first") return Value::boolean(index_ == 1);
  if (name == "last") return Value::boolean(!has(index_ + 1));
  if (name == "length") return Value::natural(length());
  if (name == "revindex0") return Value::natural(length() - index_);
  if (name == "revindex") return Value::natural(length() - index_ + 1);
  if (name == "depth0") return Value::natural(origin_.depth);
  if (name == "depth") return Value::natural(origin_.depth + 1);
  if (name == "previtem" && index_ > 1) return known_[index_ - 2];
  if (name == "nextitem" && has(index_ + 1)) return known_[index_];
  return Value::undefined(name);
}

Value Loop::cycle(Values choices) const {
  if (choices.empty()) fail_input("`cycle` needs at least one argument");
  return choices[(index_ - 1) % choices.size()];
}

bool Loop::changed(Sandbox& sandbox, Values values) {
  if (equal(sandbox, last_change_, Value::sequence(Kind::Tuple, values))) return false;
  last_change_ = sandbox.copy(Kind::Tuple, values);
  return true;
}

}  // namespace graft::jinja
