#include "jinja/expression_parser.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "jinja/builtins.h"
#include "jinja/numbers.h"

namespace graft::jinja {
namespace {

using Type = Expression::Type;

struct Spelling {
  std::string_view word;
  Operator meaning;
  int precedence;
};

constexpr int kComparing = 0;
constexpr int kTightest = 4;
constexpr Spelling kOperators[] = {
    {"==", Operator::Equal, 0},    {"!=", Operator::NotEqual, 0},
    {"<", Operator::Less, 0},      {"<=", Operator::LessOrEqual, 0},
    {">", Operator::Greater, 0},   {">=", Operator::GreaterOrEqual, 0},
    {"in", Operator::In, 0},       {"+", Operator::Add, 1},
    {"-", Operator::Subtract, 1},  {"~", Operator::Concatenate, 2},
    {"*", Operator::Multiply, 3},  {"/", Operator::Divide, 3},
    {"%", Operator::Remainder, 3}, {"//", Operator::FloorDivide, 3},
    {"**", Operator::Power, 4}};

std::optional<Operator> skip_operator(TokenReader& reader, int precedence) {
  if (precedence == kComparing && reader.sees("in", 1) && reader.skip("not")) {
    reader.next();
    return Operator::NotIn;
  }
  for (const Spelling& spelling : kOperators) {
    if (spelling.precedence == precedence && reader.skip(spelling.word)) return spelling.meaning;
  }
  return std::nullopt;
}

std::optional<Value> named_constant(std::string_view name) {
  if (name == "true" || name == "True") return Value::boolean(true);
  if (name == "false" || name == "False") return Value::boolean(false);
  if (name == "none" || name == "None") return Value::none();
  return std::nullopt;
}

}  // namespace

Expression ExpressionParser::node(Type type) const {
  return {.type = type, .line = reader_.line()};
}

Expression ExpressionParser::node(Type type, Expression&& first) const {
  Expression parent = node(type);
  add(parent, std::move(first));
  return parent;
}

// A chain such as a + b + c deepens the tree without deepening the parser, so height is checked
// too.
void ExpressionParser::add(Expression& parent, Expression&& operand) const {
  parent.height = std::max(parent.height, operand.height + 1);
  reader_.check_nesting(parent.height);
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::name(std::string_view text) const {
  return {.type = Type::Name, .line = reader_.line(), .name = text};
}

Expression ExpressionParser::constant(Value value) const {
  return {.type = Type::Constant, .line = reader_.line(), .constant = value};
}

Expression ExpressionParser::tuple_of(Rule element) {
  Expression first = (this->*element)();
  if (!reader_.sees(",")) return first;
  Expression tuple = node(Type::Collection, std::move(first));
  tuple.constant = Value::sequence(Kind::Tuple, {});
  while (reader_.skip(",") && !reader_.sees(")") && !reader_.sees(Token::Type::TagClose) &&
         !reader_.sees(Token::Type::PrintClose)) {
    add(tuple, (this->*element)());
  }
  return tuple;
}

Expression ExpressionParser::target() {
  const TokenReader::Level level(reader_);
  if (reader_.skip("(")) {
    Expression inner = targets();
    reader_.expect(")");
    return inner;
  }
  if (named_constant(reader_.peek().text)) reader_.unexpected("a name to assign to");
  Expression variable = name(reader_.expect_name());
  if (!reader_.skip(".")) return variable;
  Expression attribute = node(Type::Attribute, std::move(variable));
  attribute.name = reader_.expect_name();
  return attribute;
}

Expression ExpressionParser::expression() {
  const TokenReader::Level level(reader_);
  Expression value = disjunction();
  while (reader_.skip("if")) {
    value = node(Type::Conditional, std::move(value));
    add(value, disjunction());
    add(value, reader_.skip("else") ? expression() : constant(Value()));
  }
  return value;
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (reader_.skip("or")) {
    left = node(Type::Or, std::move(left));
    add(left, conjunction());
  }
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (reader_.skip("and")) {
    left = node(Type::And, std::move(left));
    add(left, negation());
  }
  return left;
}

Expression ExpressionParser::negation() {
  if (!reader_.skip("not")) return comparison();
  const TokenReader::Level level(reader_);
  return node(Type::Not, negation());
}

Expression ExpressionParser::comparison() {
  Expression first = arithmetic(kComparing + 1);
  std::optional<Operator> relation = skip_operator(reader_, kComparing);
  if (!relation) return first;
  Expression chain = node(Type::Comparison, std::move(first));
  for (; relation; relation = skip_operator(reader_, kComparing)) {
    chain.operators.push_back(*relation);
    add(chain, arithmetic(kComparing + 1));
  }
  return chain;
}

Expression ExpressionParser::arithmetic(int precedence) {
  if (precedence > kTightest) return filtered();
  Expression left = arithmetic(precedence + 1);
  while (const std::optional<Operator> operation = skip_operator(reader_, precedence)) {
    left = node(Type::Binary, std::move(left));
    left.operators.push_back(*operation);
    add(left, arithmetic(precedence + 1));
  }
  return left;
}

Expression ExpressionParser::filtered() {
  Expression subject = signed_operand();
  while (true) {
    if (reader_.skip("|")) {
      subject = filter(std::move(subject));
    } else if (reader_.skip("is")) {
      subject = test(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::signed_operand() {
  if (!reader_.sees("-") && !reader_.sees("+")) return postfix(primary());
  const TokenReader::Level level(reader_);
  const Operator sign = reader_.next().text == "-" ? Operator::Subtract : Operator::Add;
  Expression result = node(Type::Sign, signed_operand());
  result.operators.push_back(sign);
  return result;
}

Expression ExpressionParser::postfix(Expression subject) {
  while (true) {
    if (reader_.skip("[")) {
      subject = subscript(std::move(subject));
    } else if (reader_.skip("(")) {
      subject = node(Type::Call, std::move(subject));
      arguments(subject);
    } else if (!reader_.skip(".")) {
      return subject;
    } else if (reader_.sees(Token::Type::Integer)) {
      subject = node(Type::Item, std::move(subject));
      add(subject, number());
    } else {
      subject = node(Type::Attribute, std::move(subject));
      subject.name = reader_.expect_name();
    }
  }
}

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [&] {
    return reader_.sees(":") || reader_.sees("]") ? constant(Value::none()) : expression();
  };
  Expression result = node(Type::Item, std::move(subject));
  add(result, reader_.sees(":") ? bound() : expression());
  if (reader_.skip(":")) {
    result.type = Type::Slice;
    add(result, bound());
    add(result, reader_.skip(":") ? bound() : constant(Value::none()));
  }
  reader_.expect("]");
  return result;
}

Expression ExpressionParser::filter(Expression subject) {
  Expression result = node(Type::Filter, std::move(subject));
  result.name = reader_.expect_name();
  result.builtin = find_filter(result.name);
  if (reader_.skip("(")) arguments(result);
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = reader_.skip("not");
  Expression result = node(Type::Test, std::move(subject));
  result.name = reader_.expect_name();
  result.builtin = find_test(result.name);
  const bool has_bare_argument =
      reader_.sees(Token::Type::Name)
          ? !reader_.sees("else") && !reader_.sees("or") && !reader_.sees("and")
          : reader_.sees(Token::Type::String) || reader_.sees(Token::Type::Integer) ||
                reader_.sees(Token::Type::Float) || reader_.sees("[") || reader_.sees("{");
  if (reader_.skip("(")) {
    arguments(result);
  } else if (has_bare_argument) {
    add(result, postfix(primary()));
  }
  if (negated) return node(Type::Not, std::move(result));
  return result;
}

void ExpressionParser::arguments(Expression& call) {
  while (!reader_.sees(")")) {
    if (!call.keywords.empty() && call.keywords.back() == "**") reader_.unexpected("`)`");
    if (reader_.sees("**") || (reader_.sees("*") && !call.unpacks)) {
      call.keywords.push_back(reader_.next().text);
      call.unpacks = true;
    } else if (reader_.sees("=", 1)) {
      call.keywords.push_back(reader_.expect_name());
      reader_.next();
    } else if (!call.keywords.empty()) {
      reader_.unexpected("a named argument");
    }
    add(call, expression());
    if (!reader_.skip(",")) break;
  }
  reader_.expect(")");
}

Expression ExpressionParser::primary() {
  if (reader_.sees(Token::Type::Name)) {
    const std::string_view word = reader_.next().text;
    const std::optional<Value> value = named_constant(word);
    return value ? constant(*value) : name(word);
  }
  if (reader_.sees(Token::Type::String)) return strings();
  if (reader_.sees(Token::Type::Integer) || reader_.sees(Token::Type::Float)) return number();
  if (reader_.skip("[")) return collection(Kind::List, "]");
  if (reader_.skip("{")) return collection(Kind::Dict, "}");
  if (!reader_.skip("(")) reader_.unexpected("an expression");
  if (reader_.sees(")")) return collection(Kind::Tuple, ")");
  Expression inner = expressions();
  reader_.expect(")");
  return inner;
}

Expression ExpressionParser::collection(Kind kind, std::string_view closer) {
  Expression result = node(Type::Collection);
  result.constant = Value::sequence(kind, {});
  while (!reader_.sees(closer)) {
    add(result, expression());
    if (kind == Kind::Dict) {
      reader_.expect(":");
      add(result, expression());
    }
    if (!reader_.skip(",")) break;
  }
  reader_.expect(closer);
  return result;
}

Expression ExpressionParser::strings() {
  std::string_view text = reader_.next().text;
  if (reader_.sees(Token::Type::String)) {
    std::string& joined = texts_.emplace_back(text);
    while (reader_.sees(Token::Type::String)) joined += reader_.next().text;
    text = joined;
  }
  return constant(Value::string(text));
}

Expression ExpressionParser::number() {
  const std::string_view text = reader_.peek().text;
  const std::optional<Value> value =
      reader_.sees(Token::Type::Float) ? parse_float(text) : parse_integer(text, 0);
  if (!value) reader_.unexpected("a number of at most 64 bits");
  reader_.next();
  return constant(*value);
}

}  // namespace graft::jinja
