#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace graft {

/// `value`, or what it spells if it is JSON text, as tables must give lists and objects. Blank text
/// gives null. `name` is the field's, for errors.
Json unwrap_json(Json value, std::string_view name);

/// Spaced as Python's json.dumps spaces it, which is what models were trained on.
std::string spaced_json(const Json& value);

/// A string as it is, and anything else as JSON. Null is refused.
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
