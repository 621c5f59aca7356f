#include "grammar/schema_document.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>

#include "base/json.h"
#include "base/utf8.h"
#include "platform/error.h"

namespace graft::grammar {
namespace {

constexpr std::size_t kMaxValues = 100'000;
constexpr std::size_t kMaxTextBytes = std::size_t{1} << 20;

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

}  // namespace

SchemaDocument::SchemaDocument(const Json& root) : root_(root) { measure(root, 0); }

void SchemaDocument::measure(const Json& value, std::size_t depth) {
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

void SchemaDocument::measure_text(std::string_view text) {
  text_bytes_ += text.size();
  if (text_bytes_ > kMaxTextBytes) {
    fail_input("the schema has over {} MiB of text", kMaxTextBytes >> 20);
  }
  if (!utf8::is_valid(text)) fail_input("the schema is not UTF-8");
}

const Json& SchemaDocument::resolve(std::string_view reference, Budget& budget) const {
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

}  // namespace graft::grammar
