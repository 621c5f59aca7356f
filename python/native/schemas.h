#pragma once

#include <string>
#include <string_view>

namespace graft::python {

/// The options of each command and of each of Python's groups, as JSON for scripts/options.py.
std::string describe_schemas();

/// An OptionSpelling: `max_length`, `quantize="q4_k"`, `resume=True`, or a flag that Python lacks.
std::string as_keyword(std::string_view name, std::string_view value);

}  // namespace graft::python
