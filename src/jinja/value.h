#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace graft::jinja {

struct Builtin;

/// The Python types that a template can meet. Those from List to Items hold a run of values.
enum class Kind : std::uint8_t {
  Undefined,
  None,
  Bool,
  Int,
  Float,
  String,
  List,
  Tuple,
  Range,
  Keys,
  Values,
  Items,
  Dict,
  Generator,
  Namespace,
  Loop,
  Macro,
  Function,
  Method,
};

/// Sixteen bytes that own nothing: text and items lie in the template, in the caller's JSON or in
/// the Sandbox, all of which outlive a rendering. Text is always valid UTF-8.
class Value {
 public:
  Value() = default;

  /// `name` is what was looked for, for errors.
  static Value undefined(std::string_view name) { return {Kind::Undefined, name}; }
  static Value none() { return {Kind::None, 0, {.integer = 0}}; }
  static Value boolean(bool value) { return {Kind::Bool, 0, {.integer = value ? 1 : 0}}; }
  static Value integer(std::int64_t value) { return {Kind::Int, 0, {.integer = value}}; }
  /// From 2^63 on, a number can be printed and compared, but not computed with.
  static Value natural(std::uint64_t value);
  static Value real(double value) { return {Kind::Float, 0, {.real = value}}; }
  /// Markup is what the `safe` filter gives: text that escapes the HTML in whatever is added to it.
  static Value string(std::string_view text, bool markup = false) {
    Value value(Kind::String, text);
    value.flag_ = markup;
    return value;
  }
  /// The items of a Dict are its keys and values by turns.
  static Value sequence(Kind kind, std::span<const Value> items) {
    return {kind, items.size(), {.items = items.data()}};
  }
  static Value function(const Builtin& builtin) {
    return {Kind::Function, 0, {.function = &builtin}};
  }
  template <class Object>
  static Value object(Object& object) {
    return {Object::kKind, 0, {.object = &object}};
  }

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::Int) || is(Kind::Bool); }
  bool is_number() const { return is_integral() || is(Kind::Float); }
  bool is_markup() const { return is(Kind::String) && flag_; }
  bool is_huge() const { return is(Kind::Int) && flag_; }
  bool has_items() const { return kind_ >= Kind::List && kind_ <= Kind::Items; }
  bool is_indexed() const { return kind_ >= Kind::List && kind_ <= Kind::Range; }

  /// These four throw InputError for a value of another kind.
  std::int64_t as_integer() const {
    if (!is_integral() || flag_) mismatch("an integer of 64 bits");
    return data_.integer;
  }
  /// Wide enough to hold every integer and every double exactly.
  long double as_number() const;
  double as_double() const { return static_cast<double>(as_number()); }
  std::string_view as_string() const {
    if (!is(Kind::String)) mismatch("a string");
    return text();
  }

  std::string_view text() const { return {data_.text, size_}; }
  std::span<const Value> items() const { return {data_.items, size_}; }
  const Builtin& builtin() const { return *data_.function; }
  template <class Object>
  Object& as() const {
    return *static_cast<Object*>(data_.object);
  }

  bool truthy() const;
  /// Python's name for the type.
  std::string_view type_name() const;
  /// Whether both are the very same container or object.
  bool is_same_object(const Value& other) const;

  /// Throws InputError: `wanted` was needed, and this is something else or undefined.
  [[noreturn]] void mismatch(std::string_view wanted) const;

 private:
  union Data {
    const char* text;
    std::int64_t integer;
    double real;
    const Value* items;
    const Builtin* function;
    void* object;
  };

  Value(Kind kind, std::size_t size, Data data)
      : kind_(kind), size_(static_cast<std::uint32_t>(size)), data_(data) {}
  Value(Kind kind, std::string_view text) : Value(kind, text.size(), {.text = text.data()}) {}

  Kind kind_ = Kind::Undefined;
  bool flag_ = false;
  std::uint32_t size_ = 0;
  Data data_{};
};

using Values = std::span<const Value>;

/// What filters such as `map` give. Like Python's it is always true, has no length and is empty
/// once read. Unlike Python's it is computed at once, so what a partial reading leaves is unknown.
struct Generator {
  static constexpr Kind kKind = Kind::Generator;
  Values rest;
  bool partly_read = false;
};

struct Namespace {
  static constexpr Kind kKind = Kind::Namespace;
  /// Names and values by turns.
  std::span<Value> entries;
};

struct BoundMethod {
  static constexpr Kind kKind = Kind::Method;
  Value self;
  const Builtin* method = nullptr;
};

}  // namespace graft::jinja
