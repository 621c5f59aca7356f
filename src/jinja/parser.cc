#include "jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <unordered_map>
#include <utility>

#include "jinja/expression_parser.h"
#include "jinja/lexer.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

class Parser {
 public:
  Parser(std::string_view source, std::deque<std::string>& texts)
      : reader_(tokenize(source, texts)), parse_(reader_, texts) {}

  /// Reads up to the name of a tag in `enders`, or to the end if there are none.
  Statements statements(Words enders) {
    const TokenReader::Level level(reader_);
    const int first_line = reader_.line();
    Statements list;
    while (!reader_.sees(Token::Type::End)) {
      const Token& token = reader_.next();
      if (token.type == Token::Type::Text) {
        list.push_back({Print{parse_.constant(Value::string(token.text))}});
      } else if (token.type == Token::Type::PrintOpen) {
        list.push_back({Print{parse_.expressions()}});
        reader_.expect(Token::Type::PrintClose, "`}}`");
      } else if (std::ranges::any_of(enders, [&](auto word) { return reader_.sees(word); })) {
        return list;
      } else {
        list.push_back(tag(enders));
        reader_.expect(Token::Type::TagClose, "`%}`");
      }
    }
    if (enders.size() > 0) {
      fail_at(first_line, fmt::format("the block is never closed with `{}`", *enders.begin()));
    }
    return list;
  }

 private:
  Statement tag(Words enders) {
    if (reader_.skip("if")) return {if_tag()};
    if (reader_.skip("for")) return {for_tag()};
    if (reader_.skip("set")) return set_tag();
    if (reader_.skip("macro")) return {macro_tag()};
    if (reader_.skip("call")) return {call_tag()};
    if (reader_.skip("with")) return {with_tag()};
    if (reader_.skip("filter")) {
      return {capture(std::nullopt, parse_.filter(parse_.name(Capture::kText)), "endfilter")};
    }
    if (reader_.skip("generation")) return {With{.scope = {function_body("endgeneration")}}};
    if (reader_.sees("break") || reader_.sees("continue")) {
      if (!in_loop_)
        fail_at(reader_.line(), fmt::format("`{}` is outside a loop", reader_.peek().text));
      return {reader_.next().text == "break" ? Flow::Break : Flow::Continue};
    }
    const std::string_view name = reader_.peek().text;
    if (name.starts_with("end") || name == "else" || name == "elif") {
      reader_.unexpected(enders.size() > 0 ? fmt::format("`{}`", *enders.begin())
                                           : "an opening tag");
    }
    fail_at(reader_.line(), fmt::format("the tag `{}` is not supported", reader_.expect_name()));
  }

  Statements body(Words enders) {
    reader_.skip(":");
    reader_.expect(Token::Type::TagClose, "`%}`");
    return statements(enders);
  }

  Statements closed_body(std::string_view ender) {
    Statements list = body({ender});
    reader_.next();
    return list;
  }

  // Jinja makes a function of it, which `break` cannot leave.
  Statements function_body(std::string_view ender) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Statements list = closed_body(ender);
    in_loop_ = was_in_loop;
    return list;
  }

  If if_tag() {
    If result;
    do {
      result.branches.push_back(
          {parse_.unconditional_expressions(), body({"endif", "elif", "else"})});
    } while (reader_.skip("elif"));
    if (reader_.next().text == "else") {
      result.branches.push_back({parse_.constant(Value::boolean(true)), closed_body("endif")});
    }
    return result;
  }

  For for_tag() {
    For result{.target = parse_.targets()};
    reader_.expect("in");
    result.items = parse_.unconditional_expressions();
    if (reader_.skip("if")) result.filter = parse_.expression();
    result.recursive = reader_.skip("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    result.pass.body = body({"endfor", "else"});
    in_loop_ = was_in_loop;
    if (reader_.next().text == "else") {
      result.otherwise.body = result.recursive ? function_body("endfor") : closed_body("endfor");
    }
    return result;
  }

  Statement set_tag() {
    Expression target = parse_.targets();
    if (reader_.skip("=")) return {Set{std::move(target), parse_.expressions()}};
    return {capture(std::move(target), parse_.name(Capture::kText), "endset")};
  }

  Capture capture(std::optional<Expression> target, Expression value, std::string_view ender) {
    while (reader_.skip("|")) value = parse_.filter(std::move(value));
    return {std::move(target), std::move(value), {closed_body(ender)}};
  }

  With with_tag() {
    With result;
    while (!reader_.sees(Token::Type::TagClose)) {
      if (!result.bindings.empty()) reader_.expect(",");
      Expression target = parse_.targets();
      reader_.expect("=");
      result.bindings.push_back({std::move(target), parse_.expression()});
    }
    result.scope.body = closed_body("endwith");
    return result;
  }

  Define macro_tag() {
    Macro macro{.name = reader_.expect_name()};
    Expression target = parse_.name(macro.name);
    signature(macro);
    macro_body(macro, "endmacro");
    return {std::move(target), std::move(macro)};
  }

  CallBlock call_tag() {
    Macro caller{.name = "caller"};
    if (reader_.sees("(")) signature(caller);
    Expression call = parse_.expression();
    if (call.type != Expression::Type::Call) fail_at(call.line, "`call` needs a macro to call");
    macro_body(caller, "endcall");
    return {std::move(call), std::move(caller)};
  }

  void signature(Macro& macro) {
    reader_.expect("(");
    while (!reader_.skip(")")) {
      if (!macro.parameters.empty()) reader_.expect(",");
      macro.parameters.push_back({reader_.expect_name()});
      if (reader_.skip("=")) macro.parameters.back().fallback = parse_.expression();
    }
  }

  void macro_body(Macro& macro, std::string_view ender) {
    const std::size_t start = reader_.position();
    macro.scope.body = function_body(ender);
    const auto takes = [&](std::string_view name) {
      return reader_.passed(name, start) &&
             std::ranges::count(macro.parameters, name, &Macro::Parameter::name) == 0;
    };
    macro.takes_caller = takes("caller");
    macro.takes_kwargs = takes("kwargs");
    macro.takes_varargs = takes("varargs");
  }

  TokenReader reader_;
  ExpressionParser parse_;
  bool in_loop_ = false;
};

using Type = Expression::Type;
using Indices = std::unordered_map<std::string_view, std::size_t>;

/// Resolves one scope in two walks: the first declares its names, and the second binds each use
/// and resolves the scopes inside.
class Resolver {
 public:
  Resolver(Scope& scope, Indices& variables, const Resolver* outer = nullptr)
      : scope_(scope), variables_(variables), outer_(outer) {}

  /// `also` are expressions that are evaluated in the scope without being among its statements.
  void resolve(const std::vector<Expression*>& also = {}) {
    for (const bool binding : {false, true}) {
      binding_ = binding;
      for (Expression* expression : also) read(*expression);
      walk(scope_.body);
    }
  }

 private:
  Resolver inner(Scope& scope) const { return {scope, variables_, this}; }

  std::optional<Place> find(std::string_view name) const {
    std::size_t hops = 0;
    for (const Resolver* at = this; at != nullptr; at = at->outer_, ++hops) {
      if (const auto found = at->slots_.find(name); found != at->slots_.end()) {
        return Place{hops, found->second};
      }
    }
    return std::nullopt;
  }

  Place declare(const Slot& slot) {
    slots_[slot.name] = scope_.slots.size();
    scope_.slots.push_back(slot);
    return {0, scope_.slots.size() - 1};
  }

  void declare_variable(std::string_view name) {
    const std::size_t index = variables_.try_emplace(name, variables_.size()).first->second;
    declare({name, Slot::Start::Variable, index});
  }

  void declare_parameters(Expression& target) {
    if (target.type == Type::Attribute) fail_at(target.line, "only `set` can assign an attribute");
    if (target.type == Type::Name) target.place = declare({target.name});
    for (Expression& part : target.operands) declare_parameters(part);
  }

  void read(Expression& expression) {
    for (Expression& operand : expression.operands) read(operand);
    if (expression.type != Type::Name) return;
    if (!find(expression.name)) declare_variable(expression.name);
    expression.place = *find(expression.name);
  }

  void write(Expression& target) {
    if (target.type == Type::Attribute) return read(target);
    for (Expression& part : target.operands) write(part);
    if (target.type != Type::Name) return;
    const std::optional<Place> known = find(target.name);
    if (known && known->hops > 0) {
      declare({.name = target.name, .start = Slot::Start::Outer, .outer = *known});
    } else if (!known && branches_ > 0) {
      declare_variable(target.name);
    } else if (!known) {
      declare({target.name});
    }
    target.place = *find(target.name);
  }

  void walk(Statements& statements) {
    for (Statement& statement : statements) {
      std::visit([this](auto& node) { this->walk(node); }, statement.node);
    }
  }

  void walk(Flow /*jump*/) {}

  void walk(Print& print) { read(print.value); }

  void walk(If& choice) {
    ++branches_;
    for (If::Branch& branch : choice.branches) {
      read(branch.condition);
      walk(branch.body);
    }
    --branches_;
  }

  void walk(Set& set) {
    read(set.value);
    write(set.target);
  }

  void walk(For& loop) {
    read(loop.items);
    if (!binding_) return;
    if (loop.filter) {
      Resolver filter = inner(loop.filter_scope);
      filter.declare_parameters(loop.target);
      filter.resolve({&*loop.filter});
    }
    Resolver pass = inner(loop.pass);
    pass.declare_parameters(loop.target);
    loop.loop_slot = pass.declare({"loop"}).slot;
    pass.resolve();
    inner(loop.otherwise).resolve();
  }

  void walk(Capture& capture) {
    if (capture.target) write(*capture.target);
    if (!binding_) return;
    Resolver body = inner(capture.scope);
    body.declare({Capture::kText});
    body.resolve({&capture.value});
  }

  void walk(With& with) {
    for (Set& binding : with.bindings) read(binding.value);
    if (!binding_) return;
    Resolver body = inner(with.scope);
    for (Set& binding : with.bindings) body.declare_parameters(binding.target);
    body.resolve();
  }

  void walk(Define& define) {
    write(define.target);
    walk(define.macro);
  }

  void walk(CallBlock& block) {
    read(block.call);
    walk(block.caller);
  }

  void walk(Macro& macro) {
    if (!binding_) return;
    Resolver body = inner(macro.scope);
    std::vector<Expression*> fallbacks;
    for (Macro::Parameter& parameter : macro.parameters) {
      body.declare({parameter.name});
      if (parameter.fallback) fallbacks.push_back(&*parameter.fallback);
    }
    if (macro.takes_caller) body.declare({"caller"});
    if (macro.takes_kwargs) body.declare({"kwargs"});
    if (macro.takes_varargs) body.declare({"varargs"});
    body.resolve(fallbacks);
  }

  Scope& scope_;
  Indices& variables_;
  const Resolver* outer_;
  Indices slots_;
  bool binding_ = false;
  int branches_ = 0;
};

/// Fills in each scope's slots, each name's place and the program's variables, so that rendering
/// looks up no name. As in Jinja, the whole of a scope is read before the scopes inside it: a name
/// that it only sets later already hides the caller's variable from them.
void resolve_names(Program& program) {
  Indices variables;
  Resolver(program.root, variables).resolve();
  program.variables.resize(variables.size());
  for (const auto& [name, index] : variables) program.variables[index] = name;
}

}  // namespace

std::unique_ptr<const Program> parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    fail_input("its {} bytes pass the limit of {} MiB", source.size(), kMaxSourceBytes >> 20);
  }
  auto program = std::make_unique<Program>();
  program->root.body = Parser(source, program->texts).statements({});
  resolve_names(*program);
  return program;
}

}  // namespace graft::jinja
