#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "base/json.h"

namespace graft {

inline constexpr std::size_t kMaxTools = 256;
inline constexpr std::size_t kMaxFunctionNameBytes = 128;

struct OfferedFunction {
  /// A schema of the type "object".
  Json parameters;
  /// Whether a grammar holds the arguments to it.
  bool held = false;
};

using OfferedFunctions = std::map<std::string, OfferedFunction, std::less<>>;

enum class ResponseFormat : std::uint8_t { Text, JsonObject, JsonSchema };

/// What a chat request asks of its answers.
struct AnswerRequest {
  /// Reads `tools`, `tool_choice`, `parallel_tool_calls` and `response_format`. Throws InputError.
  static AnswerRequest read(const Json& request);

  /// Those that `tool_choice` lets the answer call.
  OfferedFunctions functions;
  /// Whether the prompt lists tools, which it does under "none" too.
  bool has_tools = false;
  bool must_call = false;
  bool several_calls = true;
  ResponseFormat format = ResponseFormat::Text;
  Json schema;
};

bool is_function_name_byte(char byte);

}  // namespace graft
