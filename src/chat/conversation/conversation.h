#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/text_range.h"

namespace graft {

/// A template that rewrites earlier turns is rendered once for each turn, in time that grows with
/// the square of this.
inline constexpr std::size_t kMaxMessages = 4096;

enum class Speaker : std::uint8_t { System, Developer, User, Assistant, Tool };

/// Text, of which some stretches may be context only.
struct Passage {
  std::string text;
  /// In order.
  std::vector<TextRange> untrained;
};

struct ChatCall {
  std::string id;
  std::string name;
  Json arguments;
  bool trained = true;
};

struct ChatMessage {
  Speaker speaker = Speaker::User;
  /// An assistant's may begin with reasoning in <think> tags.
  Passage content;
  Passage reasoning;
  std::vector<ChatCall> calls;
  /// A tool's result that is a list or an object. `content` then has it as JSON text.
  Json result;
  std::string name;
  /// The call that a tool's message answers.
  std::string call_id;
  /// Whether any of an assistant's turn is trained.
  bool trained = true;
  /// Null, or the fields that Graft does not know and a template may.
  Json extras;
  /// Its place in the user's list, from 1. 0 if it was made from a field.
  std::size_t number = 0;
};

/// What every form of row and every request becomes.
struct Conversation {
  std::vector<ChatMessage> messages;
  /// Null, or a list of `{"type": "function", "function": {...}}`.
  Json tools;
  /// Null, or the template's variables for this conversation.
  Json variables;
};

}  // namespace graft
