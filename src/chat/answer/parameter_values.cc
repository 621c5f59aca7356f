#include "chat/answer/parameter_values.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "chat/chat_messages.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::array<const char*, 2> kDefinitions = {"$defs", "definitions"};
constexpr std::array<std::string_view, 7> kTypes = {"string", "number", "integer", "boolean",
                                                    "null",   "array",  "object"};
// These narrow a string, and bare text cannot be held to them.
constexpr std::array<const char*, 6> kStringKeywords = {"minLength", "maxLength", "pattern",
                                                        "format",    "oneOf",     "allOf"};
constexpr std::array<std::string_view, 13> kObjectKeywords = {
    "type",    "properties",  "required",    "additionalProperties",
    "$defs",   "definitions", "description", "title",
    "default", "examples",    "$schema",     "$comment",
    "$id"};
constexpr std::size_t kMaxAlternatives = 256;

// Templates print these through Python's str.
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kPythonWords = {
    {{"True", "true"}, {"False", "false"}, {"None", "null"}}};

const Json kAbsent;

const Json& member(const Json& object, std::string_view name) {
  const auto found = object.find(name);
  return found == object.end() ? kAbsent : *found;
}

// Null unless `reference` names one of the root's definitions.
const Json& definition(const Json& root, const Json& reference) {
  for (const char* group : kDefinitions) {
    const std::string prefix = fmt::format("#/{}/", group);
    if (reference.is_string() && reference.get_ref<const std::string&>().starts_with(prefix)) {
      return member(
          member(root, group),
          std::string_view(reference.get_ref<const std::string&>()).substr(prefix.size()));
    }
  }
  return kAbsent;
}

// What a schema allows at its top, through references and alternatives.
class ValueKinds {
 public:
  ValueKinds(const Json& schema, const Json& root) : root_(root) { visit(schema); }

  bool allows(std::string_view type) const { return types_.contains(type); }
  bool allows_others() const { return types_.size() > (allows("string") ? 1 : 0); }

  /// The strings that `enum` and `const` list. They do not count as the type "string".
  const std::vector<std::string_view>& listed() const { return listed_; }

  /// A keyword that keeps "string" from meaning any text, or empty.
  std::string_view narrowing() const { return narrowing_; }

 private:
  void visit(const Json& schema) {
    if (++visits_ > kMaxAlternatives) {
      narrowing_ = "anyOf";
      types_.insert("string");
      return;
    }
    if (member(schema, "nullable") == true) types_.insert("null");
    if (schema.contains("const")) return add_value(schema["const"]);
    if (schema.contains("enum")) {
      for (const Json& value : schema["enum"]) add_value(value);
      return;
    }
    const Json& type = member(schema, "type");
    const auto has = [&](std::string_view name) {
      return type.is_null() || std::find(type.begin(), type.end(), name) != type.end();
    };
    if (has("string")) {
      for (const char* keyword : kStringKeywords) {
        if (schema.contains(keyword)) narrowing_ = keyword;
      }
      if (schema.contains("$ref")) return visit(definition(root_, schema["$ref"]));
      for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
        if (!member(schema, keyword).is_array()) continue;
        for (const Json& option : schema[keyword]) visit(option);
        return;
      }
    }
    if (schema == false) return;
    for (const std::string_view name : kTypes) {
      if (has(name)) types_.insert(name == "integer" ? "number" : name);
    }
  }

  void add_value(const Json& value) {
    if (value.is_string()) {
      listed_.emplace_back(value.get_ref<const std::string&>());
    } else {
      types_.insert(value.type_name());
    }
  }

  const Json& root_;
  std::size_t visits_ = 0;
  std::set<std::string_view> types_;
  std::vector<std::string_view> listed_;
  std::string_view narrowing_;
};

void collect_references(const Json& schema, std::vector<const Json*>& references) {
  if (!schema.is_structured()) return;
  const Json& reference = member(schema, "$ref");
  if (reference.is_string()) references.push_back(&reference);
  for (const Json& part : schema) collect_references(part, references);
}

// Apart from its root, a reference to another place would change its meaning.
void check_references(const std::vector<const Json*>& references, const Json& root) {
  // Searching the definitions for each would take quadratic time.
  std::set<std::string> known;
  for (const char* group : kDefinitions) {
    const Json& definitions = member(root, group);
    if (!definitions.is_object()) continue;
    for (const auto& [name, schema] : definitions.get_ref<const Json::object_t&>()) {
      if (!schema.is_null()) known.insert(fmt::format("#/{}/{}", group, name));
    }
  }
  for (const Json* reference : references) {
    if (known.contains(reference->get_ref<const std::string&>())) continue;
    fail_input("`$ref` must name one of `$defs` or `definitions`, not {:.80}",
               dump_json(*reference));
  }
}

Json standalone(const Json& schema, const Json& root) {
  Json result = schema;
  std::vector<const Json*> references;
  if (schema.is_object()) collect_references(schema, references);
  if (references.empty()) return result;
  for (const char* group : kDefinitions) {
    if (!root.contains(group)) continue;
    collect_references(root[group], references);
    result[group] = root[group];
  }
  check_references(references, root);
  return result;
}

// Most parameters are, and need no schema compiled.
bool is_plain_string(const Json& schema) {
  return member(schema, "type") == "string" &&
         schema.size() == 1 + schema.count("description") + schema.count("title");
}

Grammar parameter(const Grammar& key, const Grammar& value) {
  return Grammar::sequence({Grammar::literal(kBeginParameter), key, value, Grammar::literal("\n")});
}

std::set<std::string> required_keys(const Json& schema) {
  const Json& required = member(schema, "required");
  if (!required.is_null() && !required.is_array()) fail_input("`required` must be a list");
  std::set<std::string> keys;
  for (const Json& key : required) {
    if (!key.is_string()) fail_input("`required` must list strings, not {}", key.type_name());
    keys.insert(key.get<std::string>());
  }
  return keys;
}

}  // namespace

std::string parameter_as_json(const OfferedFunction& function, const std::string& key,
                              std::string_view text) {
  const Json& schema = member(member(function.parameters, "properties"), key);
  const ValueKinds kinds(schema, function.parameters);
  if (!kinds.allows_others() || std::ranges::count(kinds.listed(), text) > 0)
    return dump_json(text);
  std::string_view json = trim_space(text);
  for (const auto& [word, meaning] : kPythonWords) {
    if (json == word) json = meaning;
  }
  try {
    const Json value = parse_json(json, "a parameter");
    bool fits = value.is_string() ? !kinds.allows("string") : kinds.allows(value.type_name());
    // Where any text will do, the grammar has not checked this one as a value of another type.
    if (fits && function.held && kinds.allows("string") && !schema.is_null()) {
      fits = Grammar::json_schema(standalone(schema, function.parameters)).matches(json);
    }
    // The parser skips a byte order mark and stops at a null byte, which other parsers refuse.
    fits = fits && !json.starts_with('\xEF') && json.find('\0') == std::string_view::npos;
    return fits ? std::string(json) : dump_json(text);
  } catch (const InputError&) {
    return dump_json(text);
  }
}

Grammar ParameterGrammars::of(const OfferedFunction& function) {
  const Json& schema = function.parameters;
  Grammar any_parameters =
      Grammar::repeat(parameter(Grammar::text_through(">"), text_), 0, std::nullopt);
  if (!function.held) return any_parameters;
  for (const auto& [keyword, unused] : schema.get_ref<const Json::object_t&>()) {
    if (std::ranges::count(kObjectKeywords, keyword) == 0) {
      fail_input("`{:.40}` cannot be enforced where parameters are written in tags", keyword);
    }
  }
  std::set<std::string> required = required_keys(schema);
  const Json& properties = member(schema, "properties");
  if (properties.is_null() && required.empty() &&
      schema.value("additionalProperties", Json(true)) == true) {
    return any_parameters;
  }
  if (!properties.is_null() && !properties.is_object())
    fail_input("`properties` must be an object");
  std::vector<Grammar> parts;
  for (const auto& property : properties.items()) {
    const std::string& key = property.key();
    try {
      if (key.find('>') != std::string::npos) fail_input("a name in a tag cannot hold `>`");
      const Grammar one = parameter(Grammar::literal(key + ">"), value(property.value(), schema));
      parts.push_back(required.erase(key) > 0 ? one : Grammar::repeat(one, 0, 1));
    } catch (const InputError& error) {
      fail_input("property `{:.40}`: {}", key, error.what());
    }
  }
  if (!required.empty()) {
    fail_input("`required` has `{:.40}`, which `properties` lacks", *required.begin());
  }
  return Grammar::sequence(std::move(parts));
}

// A value from the line end before it through its closing tag.
Grammar ParameterGrammars::value(const Json& schema, const Json& root) {
  if (++parameters_ > kMaxParameters) {
    fail_input("the tools have more parameters than the limit of {}", kMaxParameters);
  }
  if (is_plain_string(schema)) return text_;
  const Json whole = standalone(schema, root);
  schema_bytes_ += dump_json(whole).size();
  if (schema_bytes_ > kMaxSchemaBytes) {
    fail_input("the parameters' schemas, each with its definitions, pass the limit of {} bytes",
               kMaxSchemaBytes);
  }
  const Grammar json = Grammar::json_schema(whole);
  const ValueKinds kinds(schema, root);
  if (kinds.allows("string")) {
    if (kinds.narrowing().empty()) return text_;
    fail_input("`{}` cannot be enforced on a string that is written without quotes",
               kinds.narrowing());
  }
  std::vector<Grammar> options;
  if (kinds.allows_others()) options.push_back(json);
  for (const auto& [word, meaning] : kPythonWords) {
    if (json.matches(meaning)) options.push_back(Grammar::literal(word));
  }
  for (const std::string_view text : kinds.listed()) {
    const bool can_be_written = text.find(kEndParameter) == std::string_view::npos &&
                                !text.starts_with(kEndParameter.substr(1));
    if (can_be_written && json.matches(dump_json(text))) options.push_back(Grammar::literal(text));
  }
  if (options.empty()) fail_input("no value fits its schema");
  return Grammar::sequence({Grammar::literal("\n"), Grammar::choice(std::move(options)),
                            Grammar::literal(kEndParameter)});
}

}  // namespace graft
