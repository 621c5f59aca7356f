#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "base/function_ref.h"
#include "jinja/value.h"

namespace graft::jinja {

class Sandbox;
struct For;
struct Frame;

/// The state of a `for`, which its body sees as `loop`. A filter is asked about each item as late
/// as Jinja would ask, since the body can change its answer through a namespace.
class Loop {
 public:
  static constexpr Kind kKind = Kind::Loop;
  using Filter = FunctionRef<bool(Value)>;

  /// What `loop(items)` needs in a recursive loop.
  struct Origin {
    const For* statement = nullptr;
    Frame* frame = nullptr;
    std::size_t depth = 0;
  };

  /// `filter` may be null, and is borrowed until `finish`.
  void start(Sandbox& sandbox, Values items, const Filter* filter, const Origin& origin);
  std::optional<Value> next();
  void finish() { unread_ = {}; }

  const Origin& origin() const { return origin_; }
  std::size_t length();
  Value attribute(std::string_view name);
  Value cycle(Values choices) const;
  bool changed(Sandbox& sandbox, Values values);

 private:
  /// Filters until `count` items are known, and says whether there are so many.
  bool has(std::size_t count);

  Values known_;
  Values unread_;
  std::span<Value> kept_;
  const Filter* filter_ = nullptr;
  /// Counts from 1.
  std::size_t index_ = 0;
  Value last_change_;
  Origin origin_;
};

}  // namespace graft::jinja
