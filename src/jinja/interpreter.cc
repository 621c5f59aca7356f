#include "jinja/interpreter.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>
#include <vector>

#include "base/utf8.h"
#include "jinja/access.h"
#include "jinja/builtins.h"
#include "jinja/lexer.h"
#include "jinja/loop.h"
#include "jinja/numbers.h"
#include "jinja/printing.h"
#include "jinja/sandbox.h"
#include "jinja/value.h"
#include "platform/error.h"

namespace graft::jinja {

/// The values of one scope's slots.
struct Frame {
  Frame* outer = nullptr;
  std::span<Value> slots;
  bool ended = false;

  Value& at(Place place) {
    Frame* frame = this;
    for (std::size_t i = 0; i < place.hops; ++i) frame = frame->outer;
    return frame->slots[place.slot];
  }
};

namespace {

using Type = Expression::Type;

struct Closure {
  static constexpr Kind kKind = Kind::Macro;
  const Macro* macro = nullptr;
  Frame* frame = nullptr;
};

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

/// The member `name` of `variables`, or else the global function, or else undefined. Its strings
/// are borrowed, not copied.
Value find_variable(Sandbox& sandbox, const Json& variables, std::string_view name) {
  if (const auto found = variables.find(name); found != variables.end()) {
    return borrow(sandbox, *found);
  }
  const Builtin* function = find_function(name);
  return function != nullptr ? Value::function(*function) : Value::undefined(name);
}

/// Replaces the arguments named `*` and `**` with what they hold.
void unpack_arguments(Call& call) {
  Values named;
  const auto add_named = [&](Values pair) {
    const std::string_view name = pair[0].as_string();
    if (find_entry(call.sandbox, named, pair[0]) != nullptr) {
      fail_input("the argument `{:.40}` is given twice", name);
    }
    named = call.sandbox.concatenate(named, pair);
  };
  for (std::size_t at = 0; at < call.keywords.size(); at += 2) {
    const std::string_view name = call.keywords[at].text();
    const Value value = call.keywords[at + 1];
    if (name == "*") {
      call.positional = call.sandbox.concatenate(call.positional, iterate(call.sandbox, value));
    } else if (name == "**") {
      if (!value.is(Kind::Dict)) value.mismatch("a dict after `**`");
      const Values entries = value.items();
      for (std::size_t i = 0; i < entries.size(); i += 2) add_named(entries.subspan(i, 2));
    } else {
      add_named(call.keywords.subspan(at, 2));
    }
  }
  call.keywords = named;
}

class Interpreter {
 public:
  Interpreter(const Program& program, const Json& variables, const std::tm& now,
              const Limits& limits)
      : program_(program), json_(variables), sandbox_(limits, now) {}

  std::string render() {
    try {
      variables_ = sandbox_.allocate<Argument>(program_.variables.size());
      run(program_.root.body, enter(program_.root, nullptr));
    } catch (const InputError& error) {
      fail_at(line_, error.what());
    }
    return std::move(out_);
  }

 private:
  Value variable(std::size_t index) {
    Argument& value = variables_[index];
    if (!value) value = find_variable(sandbox_, json_, program_.variables[index]);
    return *value;
  }

  void reset(const Scope& scope, Frame& frame) {
    sandbox_.spend(scope.slots.size());
    for (std::size_t i = 0; i < scope.slots.size(); ++i) {
      const Slot& slot = scope.slots[i];
      if (slot.start == Slot::Start::Undefined) frame.slots[i] = Value::undefined(slot.name);
      if (slot.start == Slot::Start::Variable) frame.slots[i] = variable(slot.variable);
      if (slot.start == Slot::Start::Outer) frame.slots[i] = frame.at(slot.outer);
    }
  }

  Frame& make_frame(const Scope& scope, Frame* outer) {
    return sandbox_.make(Frame{outer, sandbox_.allocate<Value>(scope.slots.size())});
  }

  Frame& enter(const Scope& scope, Frame* outer) {
    Frame& frame = make_frame(scope, outer);
    reset(scope, frame);
    return frame;
  }

  Flow run_to_end(const Scope& scope, Frame& frame) {
    const Flow flow = run(scope.body, frame);
    frame.ended = true;
    return flow;
  }

  void print(std::string_view text) {
    sandbox_.check_text_size(out_.size() + text.size());
    out_ += text;
  }

  /// Removes and returns what has been printed since the output had `size` bytes.
  Value take_output(std::size_t size) {
    const Value text = sandbox_.copy(std::string_view(out_).substr(size));
    out_.resize(size);
    return text;
  }

  void assign(const Expression& target, Value value, Frame& frame) {
    if (target.type == Type::Name) {
      frame.at(target.place) = value;
    } else if (target.type == Type::Attribute) {
      set_attribute(sandbox_, evaluate(target.operands[0], frame), target.name, value);
    } else {
      const Values parts = iterate(sandbox_, value);
      if (parts.size() != target.operands.size()) {
        fail_input("cannot unpack {} values into {} names", parts.size(), target.operands.size());
      }
      for (std::size_t i = 0; i < parts.size(); ++i) assign(target.operands[i], parts[i], frame);
    }
  }

  Flow run(const Statements& statements, Frame& frame) {
    const Sandbox::Level level(sandbox_);
    for (const Statement& statement : statements) {
      const Flow flow =
          std::visit([&](const auto& node) { return this->run(node, frame); }, statement.node);
      if (flow != Flow::Next) return flow;
    }
    return Flow::Next;
  }

  static Flow run(Flow jump, Frame& /*frame*/) { return jump; }

  Flow run(const Print& statement, Frame& frame) {
    print(to_string(sandbox_, evaluate(statement.value, frame)).text());
    return Flow::Next;
  }

  Flow run(const If& statement, Frame& frame) {
    for (const If::Branch& branch : statement.branches) {
      if (evaluate(branch.condition, frame).truthy()) return run(branch.body, frame);
    }
    return Flow::Next;
  }

  Flow run(const Set& statement, Frame& frame) {
    assign(statement.target, evaluate(statement.value, frame), frame);
    return Flow::Next;
  }

  Flow run(const For& statement, Frame& frame) {
    return run_loop(evaluate(statement.items, frame), {&statement, &frame});
  }

  Flow run_loop(Value items, const Loop::Origin& origin) {
    const For& statement = *origin.statement;
    Frame* filter_frame = statement.filter ? &enter(statement.filter_scope, origin.frame) : nullptr;
    const auto accepts = [&](Value item) {
      assign(statement.target, item, *filter_frame);
      return evaluate(*statement.filter, *filter_frame).truthy();
    };
    const Loop::Filter filter(accepts);
    Loop& loop = sandbox_.make(Loop());
    loop.start(sandbox_, iterate(sandbox_, items), statement.filter ? &filter : nullptr, origin);
    Frame& pass = make_frame(statement.pass, origin.frame);
    // Jinja runs `else` unless some pass has reached the end of the body.
    bool completed = false;
    Flow flow = Flow::Next;
    while (flow != Flow::Break) {
      const std::optional<Value> item = loop.next();
      if (!item) break;
      reset(statement.pass, pass);
      assign(statement.target, *item, pass);
      pass.slots[statement.loop_slot] = Value::object(loop);
      flow = run(statement.pass.body, pass);
      completed = completed || flow == Flow::Next;
    }
    if (flow == Flow::Break) mark_partly_read(items);
    loop.finish();
    pass.ended = true;
    if (completed || statement.otherwise.body.empty()) return Flow::Next;
    return run_to_end(statement.otherwise, enter(statement.otherwise, origin.frame));
  }

  Flow run(const Capture& statement, Frame& frame) {
    Frame& inner = enter(statement.scope, &frame);
    const std::size_t start = out_.size();
    const Flow flow = run_to_end(statement.scope, inner);
    inner.slots[0] = take_output(start);
    if (flow != Flow::Next) return flow;
    const Value value = evaluate(statement.value, inner);
    statement.target ? assign(*statement.target, value, frame) : print(value.as_string());
    return Flow::Next;
  }

  Flow run(const With& statement, Frame& frame) {
    Frame& inner = enter(statement.scope, &frame);
    for (const Set& binding : statement.bindings) {
      assign(binding.target, evaluate(binding.value, frame), inner);
    }
    return run_to_end(statement.scope, inner);
  }

  Flow run(const Define& statement, Frame& frame) {
    assign(statement.target, Value::object(sandbox_.make(Closure{&statement.macro, &frame})),
           frame);
    return Flow::Next;
  }

  Flow run(const CallBlock& statement, Frame& frame) {
    const Value caller = Value::object(sandbox_.make(Closure{&statement.caller, &frame}));
    print(evaluate_call(statement.call, frame, caller).as_string());
    return Flow::Next;
  }

  Value evaluate(const Expression& expression, Frame& frame) {
    const Sandbox::Level level(sandbox_);
    line_ = expression.line;
    const auto operand = [&](std::size_t i) { return evaluate(expression.operands[i], frame); };
    if (expression.type == Type::Constant) return expression.constant;
    if (expression.type == Type::Name) return frame.at(expression.place);
    if (expression.type == Type::Collection) return evaluate_collection(expression, frame);
    if (expression.type == Type::Conditional) return operand(operand(1).truthy() ? 0 : 2);
    if (expression.type >= Type::Call && expression.type <= Type::Test) {
      return evaluate_call(expression, frame);
    }
    const Value first = operand(0);
    switch (expression.type) {
      case Type::Attribute:
        return get_attribute(sandbox_, first, expression.name);
      case Type::Item:
        return get_item(sandbox_, first, operand(1));
      case Type::Slice: {
        const Value bounds[] = {operand(1), operand(2), operand(3)};
        return get_slice(sandbox_, first, bounds[0], bounds[1], bounds[2]);
      }
      case Type::Not:
        return Value::boolean(!first.truthy());
      case Type::Sign:
        return calculate(Operator::Multiply, first,
                         Value::integer(expression.operators[0] == Operator::Add ? 1 : -1));
      case Type::Binary:
        return combine(sandbox_, expression.operators[0], first, operand(1));
      case Type::And:
        return first.truthy() ? operand(1) : first;
      case Type::Or:
        return first.truthy() ? first : operand(1);
      default:
        return Value::boolean(chain_holds(expression, first, frame));
    }
  }

  bool chain_holds(const Expression& chain, Value left, Frame& frame) {
    for (std::size_t i = 0; i < chain.operators.size(); ++i) {
      const Value right = evaluate(chain.operands[i + 1], frame);
      if (!compare(sandbox_, chain.operators[i], left, right)) return false;
      left = right;
    }
    return true;
  }

  Value evaluate_collection(const Expression& expression, Frame& frame) {
    const std::span<Value> items = sandbox_.allocate<Value>(expression.operands.size());
    for (std::size_t i = 0; i < items.size(); ++i)
      items[i] = evaluate(expression.operands[i], frame);
    if (expression.constant.is(Kind::Dict)) return make_dict(sandbox_, items);
    return Value::sequence(expression.constant.kind(), items);
  }

  Value evaluate_call(const Expression& expression, Frame& frame, const Argument& caller = {}) {
    // `a.b()` needs no bound method, and can say why `append` is not there.
    const Expression& head = expression.operands[0];
    const bool is_dotted = expression.type == Type::Call && head.type == Type::Attribute;
    Value subject = evaluate(is_dotted ? head.operands[0] : head, frame);
    const Builtin* method = is_dotted ? find_method(subject.kind(), head.name) : nullptr;
    if (is_dotted && method == nullptr) subject = get_attribute(sandbox_, subject, head.name);

    const std::size_t named = expression.keywords.size();
    const std::size_t unnamed = expression.operands.size() - 1 - named;
    const std::size_t size = unnamed + 2 * (named + (caller ? 1 : 0));
    std::array<Value, 4> few;
    const std::span<Value> values =
        size <= few.size() ? std::span(few).first(size) : sandbox_.allocate<Value>(size);
    std::size_t at = 0;
    for (std::size_t i = 0; i < unnamed + named; ++i) {
      if (i >= unnamed) values[at++] = Value::string(expression.keywords[i - unnamed]);
      values[at++] = evaluate(expression.operands[i + 1], frame);
    }
    if (caller) {
      values[at] = Value::string("caller");
      values[at + 1] = *caller;
    }

    line_ = expression.line;
    Call call{sandbox_, is_dotted ? head.name : expression.name, subject, values.first(unnamed),
              values.subspan(unnamed)};
    if (expression.unpacks) unpack_arguments(call);
    if (expression.type == Type::Filter) return invoke(expression.builtin, "filter", call);
    if (expression.type == Type::Test) return invoke(expression.builtin, "test", call);
    return method != nullptr ? invoke(method, "method", call) : call_value(call);
  }

  Value call_value(Call call) {
    const Value callee = call.self;
    if (callee.is(Kind::Macro)) return call_macro(callee.as<Closure>(), call);
    if (callee.is(Kind::Loop)) return call_loop(callee.as<Loop>().origin(), call);
    if (callee.is(Kind::Function)) {
      call.name = callee.builtin().name;
      return invoke(&callee.builtin(), "function", call);
    }
    if (!callee.is(Kind::Method)) callee.mismatch("something to call");
    const auto& bound = callee.as<BoundMethod>();
    call.name = bound.method->name;
    call.self = bound.self;
    return invoke(bound.method, "method", call);
  }

  Value call_loop(Loop::Origin origin, Call call) {
    if (!origin.statement->recursive) fail_input("only a `recursive` loop can be called");
    call.name = "loop";
    ++origin.depth;
    const std::size_t start = out_.size();
    run_loop(call.only_argument("iterable"), origin);
    return take_output(start);
  }

  Value call_macro(const Closure& closure, const Call& call) {
    const Macro& macro = *closure.macro;
    if (closure.frame->ended) {
      fail_input("calling `{}` after the block that defined it is not supported", macro.name);
    }
    Frame& frame = enter(macro.scope, closure.frame);
    pass_arguments(macro, call, frame);
    const std::size_t start = out_.size();
    run_to_end(macro.scope, frame);
    return take_output(start);
  }

  void pass_arguments(const Macro& macro, const Call& call, Frame& frame) {
    const std::size_t count = macro.parameters.size();
    const std::size_t by_position = std::min(count, call.positional.size());
    std::copy_n(call.positional.begin(), by_position, frame.slots.begin());

    std::vector<Value> spare;
    for (std::size_t at = 0; at < call.keywords.size(); at += 2) {
      const std::string_view name = call.keywords[at].text();
      std::size_t slot = by_position;
      while (slot < count && macro.parameters[slot].name != name) ++slot;
      sandbox_.spend(slot);
      if (slot < count || (macro.takes_caller && name == "caller")) {
        frame.slots[slot] = call.keywords[at + 1];
      } else if (macro.takes_kwargs) {
        spare.insert(spare.end(), {call.keywords[at], call.keywords[at + 1]});
      } else {
        fail_input("the macro `{}` cannot take `{}` by name here", macro.name, name);
      }
    }

    std::size_t special = count + (macro.takes_caller ? 1 : 0);
    if (macro.takes_kwargs) frame.slots[special++] = make_dict(sandbox_, spare);
    if (macro.takes_varargs) {
      frame.slots[special] = sandbox_.copy(Kind::Tuple, call.positional.subspan(by_position));
    } else if (call.positional.size() > count) {
      fail_input("the macro `{}` takes at most {} arguments", macro.name, count);
    }

    for (std::size_t slot = by_position; slot < count; ++slot) {
      const auto& [name, fallback] = macro.parameters[slot];
      if (fallback && find_entry(sandbox_, call.keywords, Value::string(name)) == nullptr) {
        frame.slots[slot] = evaluate(*fallback, frame);
      }
    }
  }

  const Program& program_;
  const Json& json_;
  Sandbox sandbox_;
  std::span<Argument> variables_;
  std::string out_;
  int line_ = 1;
};

}  // namespace

std::string render(const Program& program, const Json& variables, const std::tm& now,
                   const Limits& limits) {
  return Interpreter(program, variables, now, limits).render();
}

}  // namespace graft::jinja
