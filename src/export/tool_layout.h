#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "export/turn_layout.h"

namespace graft {

/// As PromptRenderer, from the template's variables "messages" and "tools".
using ToolPromptRenderer = std::function<std::optional<std::string>(const Json& variables)>;

/// What a TurnLayout is, for conversations with tools. Each tool's schema, each call's name and
/// arguments and each result counts as a turn of its own.
class ToolLayout {
 public:
  /// Nothing unless the template prints schemas and arguments as JSON, and the layout then gives
  /// its text. Ollama reads no other calls.
  static std::optional<ToolLayout> derive(const ToolPromptRenderer& render);

  /// In Go's template language: `turns`' template, and this one for requests that have tools.
  std::string go_template(const TurnLayout& turns) const;

 private:
  enum class SchemaPlace : std::uint8_t { First, AfterSystem, BeforeLastQuestion };

  /// How a template prints JSON.
  struct JsonStyle {
    std::string text(const Json& value) const;

    bool is_spaced = true;
    int indent = 0;
  };

  bool learn_forms(const ToolPromptRenderer& render);
  /// `roles` has a letter for each of system, user, assistant, call and tool.
  std::vector<Turn> arranged(std::string_view roles) const;
  std::string go_body(const TurnLayout& turns) const;
  std::string call_tag() const;

  Gaps gaps_;
  SchemaPlace schema_place_ = SchemaPlace::AfterSystem;
  JsonStyle schema_style_;
  JsonStyle argument_style_;
  /// The system message goes before the last turn, if that is the user's.
  bool moves_system_ = false;
  /// A result is printed as a JSON string.
  bool quotes_results_ = false;
};

}  // namespace graft
