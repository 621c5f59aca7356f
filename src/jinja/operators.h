#pragma once

#include <cstddef>

#include "jinja/value.h"

// Python's operators and protocols. Each throws InputError where Python raises.
namespace graft::jinja {

class Sandbox;

enum class Operator {
  Add,
  Subtract,
  Multiply,
  Divide,
  FloorDivide,
  Remainder,
  Power,
  Concatenate,
  Equal,
  NotEqual,
  Less,
  LessOrEqual,
  Greater,
  GreaterOrEqual,
  In,
  NotIn,
};

/// For the operators up to Concatenate.
Value combine(Sandbox& sandbox, Operator operation, Value left, Value right);
/// For the operators from Equal on.
bool compare(Sandbox& sandbox, Operator relation, Value left, Value right);
bool equal(Sandbox& sandbox, Value left, Value right);

std::size_t length(Sandbox& sandbox, Value value);

/// What a loop over `value` meets. This uses up a generator.
Values iterate(Sandbox& sandbox, Value value);
/// Notes that Python would not have read `value` to its end.
void mark_partly_read(Value value);

/// The value for `key` among keys and values that lie by turns, or null.
const Value* find_entry(Sandbox& sandbox, Values entries, Value key);
/// Of two equal keys, the first keeps its place and takes the later value.
Value make_dict(Sandbox& sandbox, Values entries);
void require_hashable(Value key);

}  // namespace graft::jinja
