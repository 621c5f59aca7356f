#include "chat/answer/answer_request.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "platform/error.h"

namespace graft {
namespace {

// A value of the request, with the path by which errors name it. Null stands for absent.
class Field {
 public:
  Field(const Json* value, std::string path)
      : value_(value == nullptr || value->is_null() ? nullptr : value), path_(std::move(path)) {}

  bool given() const { return value_ != nullptr; }
  bool is_text() const { return given() && value_->is_string(); }

  Field operator[](const char* name) const {
    const auto found = object().find(name);
    return {found == value_->end() ? nullptr : &*found, path_.empty() ? name : path_ + "." + name};
  }

  Field item(std::size_t index) const {
    return {&list()[index], fmt::format("{}[{}]", path_, index)};
  }

  const Json& object() const { return of_type(Json::value_t::object, "an object"); }
  const Json& list() const { return of_type(Json::value_t::array, "a list"); }

  const std::string& text() const {
    return of_type(Json::value_t::string, "a string").get_ref<const std::string&>();
  }

  bool flag(bool otherwise) const {
    return given() ? of_type(Json::value_t::boolean, "true or false").get<bool>() : otherwise;
  }

  // Another key might ask for something that would then not be done.
  void allow_only(std::initializer_list<std::string_view> names) const {
    for (const auto& [name, value] : object().get_ref<const Json::object_t&>()) {
      if (value.is_null() || std::ranges::count(names, name) > 0) continue;
      fail_input("`{}.{:.40}` is not supported here; leave it out", path_, name);
    }
  }

  [[noreturn]] void refuse(std::string_view cause) const { fail_input("`{}` {}", path_, cause); }

  [[noreturn]] void refuse_text(std::string_view supported) const {
    refuse(fmt::format("must be {}, not \"{:.40}\"", supported, text()));
  }

 private:
  const Json& of_type(Json::value_t type, std::string_view name) const {
    if (!given()) refuse("is missing");
    if (value_->type() != type)
      refuse(fmt::format("must be {}, not {}", name, value_->type_name()));
    return *value_;
  }

  const Json* value_;
  std::string path_;
};

Field function_of(const Field& tool) {
  if (tool["type"].text() != "function") tool["type"].refuse_text("\"function\"");
  return tool["function"];
}

Json read_parameters(const Field& parameters) {
  if (!parameters.given() || parameters.object().empty()) {
    return {{"type", "object"}, {"properties", Json::object()}, {"additionalProperties", false}};
  }
  const Field type = parameters["type"];
  if (type.given() && type.text() != "object") type.refuse_text("\"object\"");
  Json schema = parameters.object();
  schema["type"] = "object";
  return schema;
}

OfferedFunctions read_tools(const Field& tools) {
  const std::size_t count = tools.given() ? tools.list().size() : 0;
  if (count > kMaxTools)
    tools.refuse(fmt::format("has {} tools; the limit is {}", count, kMaxTools));
  OfferedFunctions functions;
  for (std::size_t index = 0; index < count; ++index) {
    const Field function = function_of(tools.item(index));
    const std::string name = function["name"].text();
    if (name.empty() || name.size() > kMaxFunctionNameBytes ||
        !std::ranges::all_of(name, is_function_name_byte)) {
      function["name"].refuse_text(
          fmt::format("1 to {} of a-z, A-Z, 0-9 and _-.:", kMaxFunctionNameBytes));
    }
    if (functions.contains(name)) function["name"].refuse(fmt::format("repeats \"{}\"", name));
    if (function["description"].given()) function["description"].text();
    functions[name] = {read_parameters(function["parameters"]), function["strict"].flag(false)};
  }
  return functions;
}

void read_tool_choice(const Field& choice, AnswerRequest& result) {
  if (!choice.given()) return;
  if (choice.is_text()) {
    if (choice.text() == "none") result.functions.clear();
    if (choice.text() == "none" || choice.text() == "auto") return;
    if (choice.text() != "required") {
      choice.refuse_text(R"("auto", "none", "required" or an object that names a function)");
    }
    if (result.functions.empty()) choice.refuse("is \"required\", but there are no `tools`");
  } else {
    const Field name = function_of(choice)["name"];
    std::erase_if(result.functions, [&](const auto& named) { return named.first != name.text(); });
    if (!result.functions.contains(name.text())) name.refuse_text("the name of one of `tools`");
    result.several_calls = false;
  }
  result.must_call = true;
  for (auto& [name, function] : result.functions) function.held = true;
}

void read_response_format(const Field& format, AnswerRequest& result) {
  if (!format.given()) return;
  const Field type = format["type"];
  if (type.text() == "json_object") {
    format.allow_only({"type", "schema"});
    result.format = ResponseFormat::JsonObject;
    // llama-server's form, in which an empty schema stands for any object.
    const Field schema = format["schema"];
    if (schema.given() && !schema.object().empty()) result.schema = schema.object();
  } else if (type.text() == "json_schema") {
    const Field described = format["json_schema"];
    format.allow_only({"type", "json_schema"});
    described.allow_only({"name", "description", "schema", "strict"});
    // The schema is enforced whatever this says.
    described["strict"].flag(false);
    result.format = ResponseFormat::JsonSchema;
    result.schema = described["schema"].object();
  } else if (type.text() == "text") {
    format.allow_only({"type"});
  } else {
    type.refuse_text(R"("text", "json_object" or "json_schema")");
  }
}

}  // namespace

AnswerRequest AnswerRequest::read(const Json& request) {
  if (!request.is_object())
    fail_input("the request must be an object, not {}", request.type_name());
  const Field root(&request, "");
  AnswerRequest result;
  result.functions = read_tools(root["tools"]);
  result.has_tools = !result.functions.empty();
  result.several_calls = root["parallel_tool_calls"].flag(true);
  read_tool_choice(root["tool_choice"], result);
  read_response_format(root["response_format"], result);
  return result;
}

bool is_function_name_byte(char byte) {
  return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z') ||
         (byte >= '0' && byte <= '9') || byte == '_' || byte == '-' || byte == '.' || byte == ':';
}

}  // namespace graft
