#include "jinja/builtins.h"

#include <algorithm>

#include "platform/error.h"

namespace graft::jinja {
namespace {

const Builtin* find_in(Builtins builtins, std::string_view name) {
  const auto found = std::ranges::find(builtins, name, &Builtin::name);
  return found != builtins.end() ? &*found : nullptr;
}

}  // namespace

void Call::bind_into(std::span<const std::string_view> names, std::size_t required,
                     std::span<Argument> arguments) const {
  if (positional.size() > names.size()) {
    fail_input("`{}` takes at most {} arguments, not {}", name, names.size(), positional.size());
  }
  std::copy(positional.begin(), positional.end(), arguments.begin());
  for (std::size_t i = 0; i < keywords.size(); i += 2) {
    const std::string_view keyword = keywords[i].text();
    const auto found = std::find(names.begin(), names.end(), keyword);
    if (found == names.end()) fail_input("`{}` has no argument `{}`", name, keyword);
    Argument& argument = arguments[found - names.begin()];
    if (argument) fail_input("`{}` is given the argument `{}` twice", name, keyword);
    argument = keywords[i + 1];
  }
  for (std::size_t i = 0; i < required; ++i) {
    if (!arguments[i]) fail_input("`{}` needs the argument `{}`", name, names[i]);
  }
}

const Builtin* find_filter(std::string_view name) {
  const Builtin* found = find_in(scalar_filters(), name);
  return found != nullptr ? found : find_in(sequence_filters(), name);
}

const Builtin* find_test(std::string_view name) { return find_in(predicates(), name); }

const Builtin* find_function(std::string_view name) { return find_in(global_functions(), name); }

const Builtin* find_method(Kind kind, std::string_view name) {
  return find_in(kind == Kind::String ? string_methods() : container_methods(kind), name);
}

Value invoke(const Builtin* builtin, std::string_view what, const Call& call) {
  if (builtin == nullptr || builtin->run == nullptr) {
    fail_input("the {} `{:.40}` is not supported", what, call.name);
  }
  const Sandbox::Level level(call.sandbox);
  if (call.self.is(Kind::String)) call.sandbox.spend_on_text(call.self.text().size());
  return builtin->run(call);
}

}  // namespace graft::jinja
