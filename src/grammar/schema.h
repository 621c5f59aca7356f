#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "grammar/numbers.h"

namespace graft::grammar {

/// A set of JSON's types. A fraction is a number that is not an integer.
using Types = std::uint8_t;
inline constexpr Types kNull = 1;
inline constexpr Types kBoolean = 2;
inline constexpr Types kInteger = 4;
inline constexpr Types kFraction = 8;
inline constexpr Types kString = 16;
inline constexpr Types kArray = 32;
inline constexpr Types kObject = 64;
inline constexpr Types kAnyType = 127;

/// The checked keywords of one JSON Schema. It refers to the document that it was read from.
struct Schema {
  /// A JSON pointer, for errors.
  std::string place;
  /// False if the schema asks nothing but `all_of`.
  bool asserts = false;

  Types types = kAnyType;
  /// `enum` and `const`, by their `canonical_text`.
  std::optional<std::map<std::string, const Json*>> values;
  NumberLimits numbers;

  std::uint32_t min_length = 0;
  std::uint32_t max_length = kUnbounded;
  /// `pattern` and `format`.
  std::vector<std::shared_ptr<const Automaton>> patterns;

  std::vector<const Schema*> first_items;
  const Schema* other_items = nullptr;
  std::uint32_t min_items = 0;
  std::uint32_t max_items = kUnbounded;

  /// The keys of `properties`, in the document's order.
  std::vector<std::string_view> names;
  std::map<std::string_view, const Schema*> properties;
  const Schema* other_properties = nullptr;
  std::set<std::string_view> required;

  /// `allOf` and `$ref`. No cycle runs through these and `options` alone.
  std::vector<const Schema*> all_of;
  /// `anyOf`, or `oneOf` if `is_exclusive`.
  std::vector<const Schema*> options;
  bool is_exclusive = false;

  /// Null where anything will do.
  const Schema* item(std::size_t index) const {
    return index < first_items.size() ? first_items[index] : other_items;
  }
  const Schema* property(std::string_view name) const {
    const auto found = properties.find(name);
    return found != properties.end() ? found->second : other_properties;
  }
};

/// Every schema that `document` uses, the root first. Throws InputError.
std::deque<Schema> read_schemas(const Json& document, Budget& budget);

}  // namespace graft::grammar
