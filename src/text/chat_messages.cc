#include "text/chat_messages.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json.h"

namespace graft {
namespace {

constexpr std::array<std::string_view, 6> kRoles = {"system",    "developer", "user",
                                                    "assistant", "tool",      "ipython"};

std::string role_of(const Json& message) {
  const auto role = message.find("role");
  if (role == message.end() || !role->is_string()) fail_input("it has no `role`");
  const auto& name = role->get_ref<const std::string&>();
  if (std::find(kRoles.begin(), kRoles.end(), name) == kRoles.end()) {
    fail_input("its role `{:.40}` is not system, developer, user, assistant or tool", name);
  }
  return name;
}

std::string part_type(const Json& part) {
  if (part.is_string()) return "text";
  const auto type = part.find("type");
  return type != part.end() && type->is_string() ? type->get<std::string>() : "";
}

bool is_text_type(std::string_view type) {
  return type == "text" || type == "input_text" || type == "output_text";
}

std::string join_parts(const Json& parts) {
  std::string text;
  for (const Json& part : parts) {
    const std::string type = part_type(part);
    if (type.empty()) fail_input("a part of its `content` has no `type`");
    if (!is_text_type(type)) {
      fail_input("its `content` has a part of type `{:.40}`; only text is supported", type);
    }
    if (part.is_object() && !part.contains("text")) fail_input("a text part has no `text`");
    text += text_of(part.is_string() ? part : part["text"], "text");
  }
  return text;
}

// A tool may return any JSON, so its list is content parts only if it looks like them.
bool is_structured_result(const Json& content) {
  if (!content.is_array()) return content.is_object();
  return std::none_of(content.begin(), content.end(), [](const Json& part) {
    const std::string type = part.is_object() ? part_type(part) : "";
    return is_text_type(type) || type == "image" || type == "image_url" || type == "input_audio";
  });
}

Json plain_tool_calls(const Json& given) {
  Json calls = unwrap_json(given, "tool_calls");
  if (calls.is_null()) return Json::array();
  if (!calls.is_array()) fail_input("`tool_calls` must be a list, not {}", calls.type_name());
  for (Json& call : calls) {
    Json& function = call.contains("function") ? call["function"] : call;
    if (!function.contains("name") || !function["name"].is_string()) {
      fail_input("a tool call has no `name`");
    }
    Json& arguments = function["arguments"];
    arguments = unwrap_json(arguments, "arguments");
    if (arguments.is_null()) arguments = Json::object();
    if (!arguments.is_object()) {
      fail_input("a tool call's `arguments` must be an object, not {}", arguments.type_name());
    }
  }
  return calls;
}

Json plain_message(const Json& given) {
  if (!given.is_object()) fail_input("it must be an object, not {}", given.type_name());
  const std::string role = role_of(given);
  // Sets exported from tables give every message every field, and templates test for presence.
  Json message = Json::object();
  Json::object_t::Container& fields = message.get_ref<Json::object_t&>();
  for (const auto& [key, value] : given.get_ref<const Json::object_t&>()) {
    if (!value.is_null()) fields.emplace_back(key, value);
  }
  if (message.contains("function_call")) {
    fail_input("the old `function_call` field is not supported; write it as `tool_calls`");
  }
  if (message.contains("tool_calls")) {
    message["tool_calls"] = plain_tool_calls(message["tool_calls"]);
    if (message["tool_calls"].empty()) message.erase("tool_calls");
  }
  if (message.contains("weight") && message["weight"] != 0 && message["weight"] != 1) {
    fail_input("its `weight` must be 0 or 1");
  }
  if (!message.contains("content") && !message.contains("tool_calls")) {
    fail_input("it has no `content`");
  }
  Json& content = message["content"];
  if (content.is_null()) {
    content = "";
  } else if ((role != "tool" && role != "ipython") || !is_structured_result(content)) {
    content = content.is_array() ? join_parts(content) : text_of(content, "content");
  }
  return message;
}

}  // namespace

Json plain_messages(const Json& messages) {
  if (!messages.is_array()) fail_input("the messages must be a list, not {}", messages.type_name());
  if (messages.empty()) fail_input("the conversation has no messages");
  if (messages.size() > kMaxMessages) {
    fail_input("the conversation has {} messages; the limit is {}", messages.size(), kMaxMessages);
  }
  Json plain = Json::array();
  for (const Json& message : messages) {
    try {
      plain.push_back(plain_message(message));
    } catch (const InputError& error) {
      fail_input("message {}: {}", plain.size() + 1, error.what());
    }
  }
  return plain;
}

Json plain_tools(const Json& tools) {
  Json list = unwrap_json(tools, "tools");
  if (list.is_null()) return list;
  if (!list.is_array()) fail_input("`tools` must be a list, not {}", list.type_name());
  for (Json& tool : list) {
    if (tool.is_string()) tool = unwrap_json(tool, "tools");
    if (!tool.is_object())
      fail_input("each of `tools` must be an object, not {}", tool.type_name());
  }
  if (list.empty()) list = nullptr;
  return list;
}

Json unwrap_json(const Json& value, std::string_view name) {
  if (!value.is_string()) return value;
  const std::string_view text = trim_space(value.get_ref<const std::string&>());
  if (text.empty()) return nullptr;
  return parse_json(text, fmt::format("the text in `{}`", name));
}

std::string text_of(const Json& value, std::string_view name) {
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_number() && !value.is_boolean()) {
    fail_input("`{}` must be text, not {}", name, value.type_name());
  }
  // The parser rounds a whole number beyond 64 bits to a float, and its digits are gone.
  if (value.is_number_float() && std::abs(value.get<double>()) >= 0x1p63) {
    fail_input("the number in `{}` is too large to keep its digits; put it in quotes", name);
  }
  return dump_json(value);
}

std::string_view trim_space(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\r\f\v";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

Reasoned split_reasoning(std::string_view text) {
  text = trim_space(text);
  const bool opened = text.starts_with(kBeginReasoning);
  if (opened) text.remove_prefix(kBeginReasoning.size());
  const std::size_t end = text.rfind(kEndReasoning);
  if (end == std::string_view::npos) {
    return opened ? Reasoned{.reasoning = trim_space(text)} : Reasoned{.answer = text};
  }
  return {trim_space(text.substr(0, end)), trim_space(text.substr(end + kEndReasoning.size()))};
}

}  // namespace graft
