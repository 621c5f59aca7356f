#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "jinja/operators.h"
#include "jinja/value.h"

namespace graft::jinja {

/// Where a name's value lies: how many scopes outward, and in which slot there.
struct Place {
  std::size_t hops = 0;
  std::size_t slot = 0;
};

struct Expression {
  enum class Type {
    Constant,
    Name,
    Collection,  // Of the kind of `constant`. A dict's operands are keys and values by turns.
    Attribute,   // operands[0].name
    Item,        // operands[0][operands[1]]
    Slice,       // The subject, start, stop and step.
    Call,        // The callee, then the arguments, of which the last are named by `keywords`.
    Filter,      // As Call, with the subject first.
    Test,        // As Filter.
    Not,
    Sign,  // `operators` holds Add or Subtract.
    Binary,
    Comparison,  // A chain, with one of `operators` between each two operands.
    And,
    Or,
    Conditional,  // The value, the condition and the alternative.
  };

  Type type = Type::Constant;
  int line = 0;
  int height = 1;
  Value constant;
  std::string_view name;
  Place place;
  /// Null for an unknown filter or test, which is an error only if it is reached.
  const Builtin* builtin = nullptr;
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  std::vector<std::string_view> keywords;
  /// Some of `keywords` are `*` or `**`.
  bool unpacks = false;
};

/// A name that a scope holds, and what it starts as each time the scope is entered.
struct Slot {
  enum class Start { Undefined, Variable, Outer };

  std::string_view name;
  Start start = Start::Undefined;
  /// An index into Program::variables.
  std::size_t variable = 0;
  Place outer;
};

struct Statement;
using Statements = std::vector<Statement>;

/// Statements with names of their own. The parameters take the first slots.
struct Scope {
  Statements body;
  std::vector<Slot> slots;
};

struct Print {
  Expression value;
};

struct If {
  struct Branch {
    Expression condition;
    Statements body;
  };
  std::vector<Branch> branches;
};

/// A target is a Name, a Collection of targets, or the Attribute of a namespace.
struct Set {
  Expression target;
  Expression value;
};

/// The target's names have the same slots in `filter_scope` and in `pass`.
struct For {
  Expression target;
  Expression items;
  std::optional<Expression> filter;
  bool recursive = false;
  Scope filter_scope;
  Scope pass;
  std::size_t loop_slot = 0;
  Scope otherwise;
};

/// A `set` block, or without a target a `filter` block. `value` reads the body's text as kText.
struct Capture {
  static constexpr std::string_view kText = "(text)";
  std::optional<Expression> target;
  Expression value;
  Scope scope;
};

struct With {
  std::vector<Set> bindings;
  Scope scope;
};

struct Macro {
  struct Parameter {
    std::string_view name;
    std::optional<Expression> fallback;
  };
  std::string_view name;
  std::vector<Parameter> parameters;
  /// Whether the body mentions each special name. Their slots follow the parameters', in this
  /// order.
  bool takes_caller = false;
  bool takes_kwargs = false;
  bool takes_varargs = false;
  Scope scope;
};

struct Define {
  Expression target;
  Macro macro;
};

struct CallBlock {
  Expression call;
  Macro caller;
};

enum class Flow { Next, Break, Continue };

struct Statement {
  std::variant<Print, If, Set, For, Capture, With, Define, CallBlock, Flow> node;
};

struct Program {
  /// What every string_view in the program points into.
  std::deque<std::string> texts;
  Scope root;
  /// The names that the template takes from its caller or from the global functions.
  std::vector<std::string_view> variables;
};

}  // namespace graft::jinja
