#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "jinja/sandbox.h"
#include "jinja/value.h"

namespace graft::jinja {

using Argument = std::optional<Value>;

/// One call of a filter, test, method or function. The arguments' spans end with the call.
struct Call {
  Sandbox& sandbox;
  std::string_view name;
  /// What is filtered, tested or has the method.
  Value self;
  Values positional;
  /// Names and values by turns.
  Values keywords;

  /// Matches the arguments to parameters as Python does. The first `required` must be given.
  template <std::size_t Count>
  std::array<Argument, Count> bind(const std::string_view (&names)[Count],
                                   std::size_t required = 0) const {
    std::array<Argument, Count> arguments;
    bind_into(names, required, arguments);
    return arguments;
  }
  Value only_argument(std::string_view parameter) const { return *bind({parameter}, 1)[0]; }
  /// For what takes no arguments.
  Value only_self() const {
    bind_into({}, 0, {});
    return self;
  }

  void bind_into(std::span<const std::string_view> names, std::size_t required,
                 std::span<Argument> arguments) const;
};

inline bool is_true(const Argument& argument) { return argument && argument->truthy(); }
inline bool is_given(const Argument& argument) { return argument && !argument->is(Kind::None); }

struct Builtin {
  std::string_view name;
  /// Null for what Python or Jinja has and this engine has not.
  Value (*run)(const Call&) = nullptr;
};

using Builtins = std::span<const Builtin>;

Builtins scalar_filters();
Builtins sequence_filters();
Builtins predicates();
Builtins global_functions();
Builtins string_methods();
Builtins container_methods(Kind kind);

/// Each gives null for an unknown name.
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_function(std::string_view name);
const Builtin* find_method(Kind kind, std::string_view name);

/// Whether this is a method such as `append`, which the sandbox hides.
bool is_mutating(const Builtin& method);

/// Runs `builtin`, or refuses the call by name if there is none. `what` is "filter", "test", ...
Value invoke(const Builtin* builtin, std::string_view what, const Call& call);

/// String methods that are filters too.
std::string_view strip_characters(const Call& call, std::string_view text, bool left, bool right);
Value replace_text(const Call& call, std::string_view text, Value old, Value replacement,
                   const Argument& count);
Values split_lines(Sandbox& sandbox, std::string_view text, bool keep_ends);
Value join_text(Sandbox& sandbox, Values items, std::string_view separator);

}  // namespace graft::jinja
