#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace graft {

namespace grammar {
struct Rule;
}

/// A set of UTF-8 texts. Immutable, safe to use from many threads, and cheap to copy.
class Grammar {
 public:
  /// The JSON texts that `schema` accepts. Throws InputError, naming the keyword and its place, for
  /// a schema that is malformed, beyond the limits, or has a keyword that would not be enforced.
  static Grammar json_schema(const Json& schema);
  static Grammar json_object();

  static Grammar literal(std::string_view text);
  /// Any text up to and including the first `end`.
  static Grammar text_through(std::string_view end);
  /// Any text that contains none of `parts`, which are UTF-8 and not empty.
  static Grammar text_without(const std::vector<std::string>& parts);
  static Grammar sequence(std::vector<Grammar> parts);
  static Grammar choice(std::vector<Grammar> options);
  /// Without `max`, any number from `min` on.
  static Grammar repeat(const Grammar& part, int min, std::optional<int> max);

  bool matches(std::string_view text) const;

 private:
  friend class Constraint;
  struct Node;

  template <class Build>
  static Grammar make(std::vector<Grammar> parts, const Build& build);
  const grammar::Rule& root() const;

  std::shared_ptr<const Node> node_;
};

}  // namespace graft
