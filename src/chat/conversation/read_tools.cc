#include <utility>

#include "base/strings.h"
#include "chat/chat_messages.h"
#include "chat/conversation/message_reader.h"
#include "platform/error.h"

namespace graft {
namespace {

// Gemini writes JSON Schema's types in capitals.
void lower_types(Json& schema) {
  if (!schema.is_object()) return;
  for (auto& [key, value] : schema.get_ref<Json::object_t&>()) {
    if (key == "type" && value.is_string()) value = lower_case(value.get<std::string>());
    if (key == "items") lower_types(value);
    if (key != "properties" && key != "anyOf") continue;
    for (Json& inner : value) lower_types(inner);
  }
}

/// The same fields in the same order, with the parameters under OpenAI's name.
Json plain_function(Json given, bool is_gemini) {
  Json function = Json::object();
  Json::object_t::Container& fields = function.get_ref<Json::object_t&>();
  for (auto& [key, value] : given.get_ref<Json::object_t&>()) {
    if (key == "type" && value == "function") continue;
    if (tool_names().find(key).meaning != Meaning::Arguments) {
      fields.emplace_back(key, std::move(value));
      continue;
    }
    Json schema = unwrap_json(std::move(value), key);
    // Bedrock wraps it once more.
    if (key != "parameters" && schema.size() == 1 && schema.contains("json")) {
      schema = unwrap_json(std::move(schema["json"]), key);
    }
    if (is_gemini) lower_types(schema);
    fields.emplace_back("parameters", std::move(schema));
  }
  return function;
}

void add_tools(Json& given, Json& tools, bool is_gemini) {
  if (given.is_null()) return;
  if (given.is_array()) {
    for (Json& tool : given) add_tools(tool, tools, is_gemini);
    return;
  }
  if (!given.is_object())
    fail_input("each of `tools` must be an object, not {}", given.type_name());
  FieldAudit audit;
  const FieldSet fields(given, tool_names(), audit);
  const NamedValue list = fields.find(Meaning::Tools);
  const NamedValue inner = fields.find(Meaning::Calls);
  if (list) return add_tools(*list.value, tools, list.entry.spelling == "function_declarations");
  if (inner && !inner.value->is_object()) fail_input("a tool's `{}` must be an object", inner.name);
  if (inner.name == "function" && given.contains("type")) {
    *inner.value = plain_function(std::move(*inner.value), is_gemini);
  } else if (inner || given.contains("name")) {
    Json function = plain_function(std::move(inner ? *inner.value : given), is_gemini);
    given = {{"type", "function"}, {"function", std::move(function)}};
  }
  // What is no function, such as a built-in tool, is for the template to know.
  tools.push_back(std::move(given));
}

}  // namespace

Json read_tools(const NamedValue& tools) {
  Json given = unwrap_json(std::move(*tools.value), tools.name);
  if (given.is_null()) return given;
  if (given.is_array()) {
    for (Json& tool : given) tool = unwrap_json(std::move(tool), tools.name);
  } else if (!given.is_object()) {
    fail_input("`{}` must be a list, not {}", tools.name, given.type_name());
  } else if (given.empty() || (tools.entry.spelling == "tool_config" && !given.contains("tools"))) {
    // Gemini's says only how tools are chosen.
    return nullptr;
  }
  Json list;
  add_tools(given, list, false);
  return list;
}

}  // namespace graft
