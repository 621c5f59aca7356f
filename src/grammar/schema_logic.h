#pragma once

#include <deque>
#include <string>
#include <vector>

#include "grammar/schema.h"

namespace graft::grammar {

/// Schemas that a value must all satisfy, each by its own keywords and `options`.
using Conjunction = std::vector<const Schema*>;

/// Equal for values that JSON Schema holds equal, such as 1 and 1.0.
std::string canonical_text(const Json& value, Budget& budget);

/// Throws InputError if a schema leads back to itself, or too far, without entering a value.
void check_references(const std::deque<Schema>& schemas);

/// Adds `schema`, unless it is null, and everything in its `all_of`.
void conjoin(const Schema* schema, Conjunction& all, Budget& budget);

Types common_types(const Conjunction& all);

bool satisfies(const Json& value, const Conjunction& all, Budget& budget);

/// Throws InputError unless it can show that no value of `types` satisfies two of the options.
void check_exclusive(const Schema& choice, Types types, Budget& budget);

}  // namespace graft::grammar
