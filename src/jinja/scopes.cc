#include "jinja/scopes.h"

#include <unordered_map>

#include "jinja/lexer.h"

namespace graft::jinja {
namespace {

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

}  // namespace

void resolve_names(Program& program) {
  Indices variables;
  Resolver(program.root, variables).resolve();
  program.variables.resize(variables.size());
  for (const auto& [name, index] : variables) program.variables[index] = name;
}

}  // namespace graft::jinja
