#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "jinja/syntax.h"
#include "jinja/token_reader.h"

namespace graft::jinja {

/// Recursive descent with Jinja's precedence, which is not quite Python's.
class ExpressionParser {
 public:
  ExpressionParser(TokenReader& reader, std::deque<std::string>& texts)
      : reader_(reader), texts_(texts) {}

  Expression expression();
  /// One expression, or several with commas as a tuple.
  Expression expressions() { return tuple_of(&ExpressionParser::expression); }
  /// The same, leaving an `if` that follows to the caller.
  Expression unconditional_expressions() { return tuple_of(&ExpressionParser::disjunction); }
  /// What can be assigned to.
  Expression targets() { return tuple_of(&ExpressionParser::target); }
  /// One filter, from its name on.
  Expression filter(Expression subject);

  Expression name(std::string_view text) const;
  Expression constant(Value value) const;

 private:
  using Rule = Expression (ExpressionParser::*)();

  Expression node(Expression::Type type) const;
  Expression node(Expression::Type type, Expression&& first) const;
  void add(Expression& parent, Expression&& operand) const;

  Expression tuple_of(Rule element);
  Expression target();
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(int precedence);
  Expression filtered();
  Expression signed_operand();
  Expression postfix(Expression subject);
  Expression subscript(Expression subject);
  Expression test(Expression subject);
  void arguments(Expression& call);
  Expression primary();
  Expression collection(Kind kind, std::string_view closer);
  Expression strings();
  Expression number();

  TokenReader& reader_;
  std::deque<std::string>& texts_;
};

}  // namespace graft::jinja
