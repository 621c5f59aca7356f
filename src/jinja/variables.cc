#include "jinja/variables.h"

#include <cstdint>
#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "jinja/builtins.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

Value borrow_text(Sandbox& sandbox, const std::string& text) {
  sandbox.check_text_size(text.size());
  if (!utf8::is_valid(text)) fail_input("a text given to the template is not UTF-8");
  return Value::string(text);
}

Value borrow(Sandbox& sandbox, const Json& json) {
  const Sandbox::Level level(sandbox);
  if (json.is_string()) return borrow_text(sandbox, json.get_ref<const std::string&>());
  if (json.is_object()) {
    const std::span<Value> entries = sandbox.allocate<Value>(2 * json.size());
    std::size_t at = 0;
    for (const auto& [key, member] : json.get_ref<const Json::object_t&>()) {
      entries[at++] = borrow_text(sandbox, key);
      entries[at++] = borrow(sandbox, member);
    }
    return Value::sequence(Kind::Dict, entries);
  }
  if (json.is_array()) {
    const std::span<Value> items = sandbox.allocate<Value>(json.size());
    for (std::size_t i = 0; i < items.size(); ++i) items[i] = borrow(sandbox, json[i]);
    return Value::sequence(Kind::List, items);
  }
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_unsigned()) return Value::natural(json.get<std::uint64_t>());
  if (json.is_number_integer()) return Value::integer(json.get<std::int64_t>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  return Value::none();
}

}  // namespace

Value find_variable(Sandbox& sandbox, const Json& variables, std::string_view name) {
  if (const auto found = variables.find(name); found != variables.end()) {
    return borrow(sandbox, *found);
  }
  const Builtin* function = find_function(name);
  return function != nullptr ? Value::function(*function) : Value::undefined(name);
}

}  // namespace graft::jinja
