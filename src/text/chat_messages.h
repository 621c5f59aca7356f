#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace graft {

/// Each assistant turn renders all that came before it, so time grows with the square of this.
inline constexpr std::size_t kMaxMessages = 4096;

/// Checks a list of messages in OpenAI's form and gives each spelling of it the same plain form:
/// content is one string, a tool call's `arguments` are an object, and null fields are gone.
Json plain_messages(const Json& messages);

/// A list of tool schemas, which may be given as JSON text. Null if there are none.
Json plain_tools(const Json& tools);

/// `value`, or what it spells if it is JSON text, as tables must give lists and objects. Blank text
/// gives null. `name` is the field's, for errors.
Json unwrap_json(const Json& value, std::string_view name);

/// A string as it is; a number or a truth value as JSON writes it. Anything else is refused.
std::string text_of(const Json& value, std::string_view name);

std::string_view trim_space(std::string_view text);

inline constexpr std::string_view kEmptyAnswerCaveat =
    "an answer is empty, which trains the model to say nothing";

inline constexpr std::string_view kBeginReasoning = "<think>";
inline constexpr std::string_view kEndReasoning = "</think>";
/// Other models' special tokens for the same. The first is followed by a line, "thought".
inline constexpr std::string_view kBeginThought = "<|channel>";
inline constexpr std::string_view kEndThought = "<channel|>";

/// The parts of an assistant's text, each without outer white space.
struct Reasoned {
  std::string_view reasoning;
  std::string_view answer;
};

Reasoned split_reasoning(std::string_view text);

}  // namespace graft
