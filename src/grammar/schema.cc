#include "grammar/schema.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "base/json.h"
#include "base/utf8.h"
#include "grammar/budget.h"
#include "grammar/pattern.h"
#include "grammar/schema_logic.h"
#include "grammar/string_formats.h"
#include "platform/error.h"

namespace graft::grammar {
namespace {

constexpr std::size_t kMaxValues = 100'000;
constexpr std::size_t kMaxTextBytes = std::size_t{1} << 20;
constexpr std::size_t kMaxSchemas = 10'000;
constexpr std::size_t kMaxPlaceBytes = 200;

// Whether `keyword` is an assertion of some draft that is not enforced. Keywords of no draft are
// annotations.
bool is_unsupported(std::string_view keyword, const Json& value) {
  constexpr auto kUnsupported = std::to_array<std::string_view>(
      {"not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas",
       "patternProperties", "maxProperties", "unevaluatedProperties", "unevaluatedItems",
       "contains", "minContains", "maxContains", "$dynamicRef", "$recursiveRef", "divisibleBy",
       "extends", "disallow"});
  if (keyword == "uniqueItems") return value != false;
  if (keyword == "minProperties") return value != 0;
  if (keyword == "propertyNames") return value != true && value != Json{{"type", "string"}};
  return std::ranges::find(kUnsupported, keyword) != kUnsupported.end();
}

void expect(bool holds, std::string_view what) {
  if (!holds) fail_input("it must be {}", what);
}

const std::string& read_string(const Json& value) {
  expect(value.is_string(), "a string");
  return value.get_ref<const std::string&>();
}

Number read_number(const Json& value) {
  expect(value.is_number(), "a number");
  return value.get<Number>();
}

// No answer is as long as the largest count.
std::uint32_t read_count(const Json& value) {
  const Number count = read_number(value);
  expect(count >= 0 && count == std::floor(count), "a whole number");
  return static_cast<std::uint32_t>(std::min<Number>(count, kUnbounded - 1));
}

Types read_type(const Json& value) {
  static const std::map<std::string_view, Types> kTypes{
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger},
      {"string", kString}, {"array", kArray},     {"number", kInteger | kFraction},
      {"object", kObject}};
  const auto found = kTypes.find(read_string(value));
  expect(found != kTypes.end(), "null, boolean, integer, number, string, array or object");
  return found->second;
}

Types read_types(const Json& value) {
  if (!value.is_array()) return read_type(value);
  Types types = 0;
  for (const Json& name : value) types |= read_type(name);
  return types;
}

std::string below(const std::string& place, std::string_view step) {
  if (place.size() + step.size() < kMaxPlaceBytes) return fmt::format("{}/{}", place, step);
  return place.ends_with("/...") ? place : place + "/...";
}

std::string decode_percents(std::string_view text) {
  std::string result;
  for (std::size_t at = 0; at < text.size(); ++at) {
    auto byte = static_cast<std::uint8_t>(text[at]);
    if (byte == '%' && at + 2 < text.size()) {
      const char* const digits = text.data() + at + 1;
      std::uint8_t decoded = 0;
      if (std::from_chars(digits, digits + 2, decoded, 16).ptr == digits + 2) {
        byte = decoded;
        at += 2;
      }
    }
    result += static_cast<char>(byte);
  }
  return result;
}

// One step of a JSON pointer. Null if there is nothing there.
const Json* child(const Json& parent, std::string_view step) {
  if (parent.is_array()) {
    std::size_t index = 0;
    const auto [end, error] = std::from_chars(step.data(), step.data() + step.size(), index);
    const bool is_index = error == std::errc() && end == step.data() + step.size();
    return is_index && index < parent.size() ? &parent[index] : nullptr;
  }
  std::string key;
  while (!step.empty()) {
    const bool is_escape = step.starts_with("~0") || step.starts_with("~1");
    key += step.starts_with("~1") ? '/' : step[0];
    step.remove_prefix(is_escape ? 2 : 1);
  }
  const auto found = parent.find(key);
  return found != parent.end() ? &*found : nullptr;
}

/// The JSON of a schema, known to be UTF-8 and within the limits on size and depth.
class SchemaDocument {
 public:
  /// `root` must outlive this. Throws InputError.
  explicit SchemaDocument(const Json& root) : root_(root) { measure(root, 0); }

  const Json& root() const { return root_; }

  /// What a `$ref` points to. Throws InputError.
  const Json& resolve(std::string_view reference, Budget& budget) const {
    if (reference != "#" && !reference.starts_with("#/")) {
      fail_input("only a pointer into the same schema, such as #/$defs/name, is supported");
    }
    if (has_inner_base_) fail_input("it is not supported together with an '$id' below the root");
    const std::string pointer = decode_percents(reference.substr(1));
    const Json* target = &root_;
    for (std::string_view rest = pointer; !rest.empty();) {
      const std::size_t end = std::min(rest.find('/', 1), rest.size());
      // An object's keys are searched one by one.
      budget.spend(1 + target->size() / 16);
      target = child(*target, rest.substr(1, end - 1));
      if (target == nullptr) fail_input("there is nothing at {:.200}", reference);
      rest.remove_prefix(end);
    }
    return *target;
  }

 private:
  void measure(const Json& value, std::size_t depth) {
    if (depth > kMaxJsonDepth) fail_input("the schema is nested over {} deep", kMaxJsonDepth);
    if (++values_ > kMaxValues) fail_input("the schema has over {} values", kMaxValues);
    if (value.is_string()) measure_text(value.get_ref<const std::string&>());
    if (!value.is_structured()) return;
    for (auto part = value.begin(); part != value.end(); ++part) {
      if (value.is_object()) {
        measure_text(part.key());
        has_inner_base_ |= depth > 0 && part.key() == "$id" && part->is_string() &&
                           !part->get_ref<const std::string&>().starts_with('#');
      }
      measure(*part, depth + 1);
    }
  }

  void measure_text(std::string_view text) {
    text_bytes_ += text.size();
    if (text_bytes_ > kMaxTextBytes) {
      fail_input("the schema has over {} MiB of text", kMaxTextBytes >> 20);
    }
    if (!utf8::is_valid(text)) fail_input("the schema is not UTF-8");
  }

  const Json& root_;
  std::size_t values_ = 0;
  std::size_t text_bytes_ = 0;
  /// An `$id` below the root, which would change what the references under it mean.
  bool has_inner_base_ = false;
};

/// Reads each schema from a queue, so that no chain of references deepens the stack.
class Reader {
 public:
  Reader(const Json& document, Budget& budget) : document_(document), budget_(budget) {}

  std::deque<Schema> run() {
    schema_at(document_.root(), "#");
    for (; !unread_.empty(); unread_.pop_front()) {
      read(*unread_.front().first, *unread_.front().second);
    }
    return std::move(schemas_);
  }

 private:
  Schema& add(std::string place) {
    if (schemas_.size() == kMaxSchemas) fail_input("there are over {} schemas", kMaxSchemas);
    return schemas_.emplace_back(Schema{.place = std::move(place)});
  }

  const Schema* schema_at(const Json& json, std::string place) {
    Schema*& schema = known_[&json];
    if (schema == nullptr) {
      schema = &add(std::move(place));
      unread_.emplace_back(&json, schema);
    }
    return schema;
  }

  std::vector<const Schema*> schemas_at(const Json& list, const std::string& place) {
    expect(list.is_array(), "a list of schemas");
    std::vector<const Schema*> result;
    for (const Json& json : list) {
      result.push_back(schema_at(json, below(place, std::to_string(result.size()))));
    }
    return result;
  }

  void read(const Json& json, Schema& whole) {
    if (json.is_boolean()) {
      whole.asserts = json == false;
      if (whole.asserts) whole.types = 0;
      return;
    }
    if (!json.is_object())
      fail_input("the schema at {} must be an object or a boolean", whole.place);
    const bool is_nullable = json.contains("nullable") && json["nullable"] == true;
    Schema& schema = is_nullable ? besides_null(whole) : whole;
    for (const auto& [keyword, value] : json.get_ref<const Json::object_t&>()) {
      if (is_unsupported(keyword, value)) {
        fail_input("the schema's '{}' at {} is not supported", keyword, schema.place);
      }
      try {
        read_combination(keyword, value, schema);
        schema.asserts |=
            read_general(keyword, value, schema) || read_for_numbers(keyword, json, schema) ||
            read_for_strings(keyword, json, schema) || read_for_arrays(keyword, json, schema) ||
            read_for_objects(keyword, value, schema);
      } catch (const InputError& error) {
        fail_input("the schema's '{}' at {}: {}", keyword, schema.place, error.what());
      }
    }
  }

  // Makes `whole` a choice between null and the schema that is returned.
  Schema& besides_null(Schema& whole) {
    Schema& null = add(whole.place);
    Schema& rest = add(whole.place);
    null.types = kNull;
    null.asserts = whole.asserts = true;
    whole.options = {&null, &rest};
    return rest;
  }

  void read_combination(std::string_view keyword, const Json& value, Schema& schema) {
    if (keyword == "$ref") {
      const std::string& reference = read_string(value);
      const Json& target = document_.resolve(reference, budget_);
      schema.all_of.push_back(schema_at(target, reference.substr(0, kMaxPlaceBytes)));
    } else if (keyword == "allOf") {
      const auto parts = schemas_at(value, below(schema.place, keyword));
      schema.all_of.insert(schema.all_of.end(), parts.begin(), parts.end());
    } else if (keyword == "anyOf" || keyword == "oneOf") {
      Schema& choice = add(schema.place);
      choice.options = schemas_at(value, below(schema.place, keyword));
      expect(!choice.options.empty(), "a list of at least one schema");
      choice.asserts = true;
      choice.is_exclusive = keyword == "oneOf";
      schema.all_of.push_back(&choice);
    }
  }

  // This and the next four return whether the keyword is theirs.
  bool read_general(std::string_view keyword, const Json& value, Schema& schema) {
    if (keyword == "type") {
      schema.types = read_types(value);
      return true;
    }
    if (keyword != "enum" && keyword != "const") return false;
    std::map<std::string, const Json*> values;
    const auto add_value = [&](const Json& one) {
      std::string text = canonical_text(one, budget_);
      if (!schema.values || schema.values->contains(text)) values.emplace(std::move(text), &one);
    };
    if (keyword == "const") {
      add_value(value);
    } else {
      expect(value.is_array(), "a list");
      for (const Json& one : value) add_value(one);
    }
    schema.values = std::move(values);
    return true;
  }

  static bool read_for_numbers(std::string_view keyword, const Json& json, Schema& schema) {
    // In draft 4, an exclusive bound is a flag on the inclusive one.
    const auto exclusive = [&](const char* inclusive, Number none) {
      const Json& value = json[keyword];
      if (!value.is_boolean()) return read_number(value);
      return value == true && json.contains(inclusive) ? read_number(json[inclusive]) : none;
    };
    NumberLimits limits;
    if (keyword == "minimum") {
      limits.minimum = read_number(json[keyword]);
    } else if (keyword == "maximum") {
      limits.maximum = read_number(json[keyword]);
    } else if (keyword == "exclusiveMinimum") {
      limits.exclusive_minimum = exclusive("minimum", limits.exclusive_minimum);
    } else if (keyword == "exclusiveMaximum") {
      limits.exclusive_maximum = exclusive("maximum", limits.exclusive_maximum);
    } else if (keyword == "multipleOf") {
      limits.multiple_of = read_count(json[keyword]);
      expect(limits.multiple_of > 0, "above zero");
    } else {
      return false;
    }
    schema.numbers.narrow(limits);
    return true;
  }

  bool read_for_strings(std::string_view keyword, const Json& json, Schema& schema) {
    if (keyword == "minLength") {
      schema.min_length = read_count(json[keyword]);
    } else if (keyword == "maxLength") {
      schema.max_length = read_count(json[keyword]);
    } else if (keyword == "pattern") {
      add_pattern(read_string(json[keyword]), schema);
    } else if (keyword == "format") {
      // OpenAPI's int32, double and the like only describe storage.
      if (json.contains("type") && (read_types(json["type"]) & kString) == 0) return false;
      const std::string& name = read_string(json[keyword]);
      const std::optional<std::string> pattern = format_pattern(name);
      if (!pattern) fail_input("'{:.40}' is not supported", name);
      add_pattern(*pattern, schema);
    } else {
      return false;
    }
    return true;
  }

  void add_pattern(const std::string& pattern, Schema& schema) {
    if (pattern.empty()) return;
    std::shared_ptr<const Automaton>& automaton = patterns_[pattern];
    if (!automaton) automaton = std::make_shared<Automaton>(compile_pattern(pattern, budget_));
    schema.patterns.push_back(automaton);
  }

  bool read_for_arrays(std::string_view keyword, const Json& json, Schema& schema) {
    // Before draft 2020-12, `items` could be a list, which `additionalItems` followed.
    const auto lists_items = [&] { return json.contains("items") && json["items"].is_array(); };
    if (keyword == "minItems") {
      schema.min_items = read_count(json[keyword]);
    } else if (keyword == "maxItems") {
      schema.max_items = read_count(json[keyword]);
    } else if (keyword == "prefixItems" || (keyword == "items" && lists_items())) {
      expect(schema.first_items.empty(), "the only list of items");
      schema.first_items = schemas_at(json[keyword], below(schema.place, keyword));
    } else if (keyword == "items" || (keyword == "additionalItems" && lists_items())) {
      schema.other_items = schema_at(json[keyword], below(schema.place, keyword));
    } else {
      return false;
    }
    return true;
  }

  bool read_for_objects(std::string_view keyword, const Json& value, Schema& schema) {
    if (keyword == "properties") {
      expect(value.is_object(), "an object");
      const std::string place = below(schema.place, keyword);
      for (const auto& [name, json] : value.get_ref<const Json::object_t&>()) {
        schema.names.emplace_back(name);
        schema.properties[name] = schema_at(json, below(place, name));
      }
    } else if (keyword == "additionalProperties") {
      schema.other_properties = schema_at(value, below(schema.place, keyword));
    } else if (keyword == "required") {
      expect(value.is_array(), "a list of names");
      for (const Json& name : value) schema.required.insert(read_string(name));
    } else {
      return false;
    }
    return true;
  }

  SchemaDocument document_;
  Budget& budget_;
  std::deque<Schema> schemas_;
  std::deque<std::pair<const Json*, Schema*>> unread_;
  std::unordered_map<const Json*, Schema*> known_;
  std::map<std::string, std::shared_ptr<const Automaton>> patterns_;
};

}  // namespace

std::deque<Schema> read_schemas(const Json& document, Budget& budget) {
  std::deque<Schema> schemas = Reader(document, budget).run();
  check_references(schemas);
  return schemas;
}

}  // namespace graft::grammar
