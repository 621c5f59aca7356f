#pragma once

#include <optional>
#include <string>
#include <string_view>

// Text as Ollama reads it. Its Modelfiles have no escapes, and lose characters that do not print.
namespace graft {

/// A string literal of Go's templates, which a Modelfile carries unchanged.
std::string go_literal(std::string_view text);

/// `text` as the value of a Modelfile's command, or nothing if no spelling keeps it.
std::optional<std::string> modelfile_value(std::string_view text);

}  // namespace graft
