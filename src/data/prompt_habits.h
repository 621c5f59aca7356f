#pragma once

#include <cstdint>

#include "chat/chat_format.h"

namespace graft {

/// What the prompts of some rows have in common. A model that has only ever seen one system
/// message needs it later too.
struct PromptHabits {
  static PromptHabits of(const Conversation& conversation);
  static PromptHabits of_raw(std::string_view prompt, const ChatFormat& chat) {
    return chat.looks_templated(prompt) ? PromptHabits{.templated_pairs = 1}
                                        : PromptHabits{.raw_pairs = 1};
  }

  void add(const PromptHabits& rows);
  /// Makes `prompt`, under which the rows were read, that of a model that is trained on them.
  void apply_to(SavedPrompt& prompt) const;

  std::int64_t prompts() const { return conversations + raw_pairs + templated_pairs; }

  std::int64_t conversations = 0;
  /// Pairs that got no template, apart from and among those that had been through one.
  std::int64_t raw_pairs = 0;
  std::int64_t templated_pairs = 0;
  /// The system message and the variables that every conversation brought, and the frame of every
  /// prompt.
  SavedPrompt shared;
};

}  // namespace graft
