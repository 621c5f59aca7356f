#pragma once

#include <string_view>

#include "jinja/sandbox.h"
#include "jinja/value.h"

namespace graft::jinja {

/// `subject.name`: a method first, then a key. So `schema.items` is the dict's method even where
/// the dict has such a key, and some real templates depend on that.
Value get_attribute(Sandbox& sandbox, Value subject, std::string_view name);

/// `subject[key]`: a key or index first, then a method.
Value get_item(Sandbox& sandbox, Value subject, Value key);

/// `subject[start:stop:step]`, where a bound that is left out is None. Text is cut by characters.
Value get_slice(Sandbox& sandbox, Value subject, Value start, Value stop, Value step);

/// transformers forbids names that begin with an underscore.
void check_namespace_name(std::string_view name);

void set_attribute(Sandbox& sandbox, Value subject, std::string_view name, Value value);

}  // namespace graft::jinja
