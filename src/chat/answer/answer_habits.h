#pragma once

#include <cstdint>
#include <string_view>

namespace graft {

inline constexpr std::string_view kBeginCall = "<tool_call>";
inline constexpr std::string_view kEndCall = "</tool_call>";
inline constexpr std::string_view kCallAddress = "to=functions.";

/// How a tool call looks in an answer's text.
enum class CallSyntax : std::uint8_t {
  Unknown,
  /// <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
  TaggedJson,
  /// <tool_call><function=f><parameter=a>1</parameter></function></tool_call>, a part on each line.
  TaggedParameters,
  /// {"name": "f", "parameters": {"a": 1}}
  BareJson,
  /// to=functions.f {"a": 1}, as AnswerStream gives a message to a tool in channels.
  Addressed,
};

/// What a chat template shows of the answers that its model writes.
struct AnswerHabits {
  CallSyntax calls = CallSyntax::Unknown;
  bool text_before_calls = true;
  bool several_calls = true;
  bool reasons = false;
  bool channels = false;
};

}  // namespace graft
