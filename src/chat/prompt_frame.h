#pragma once

#include <span>
#include <string>
#include <string_view>

namespace graft {

struct ChatMessage;

/// The text around the only field of a --prompt-template. A model that has only ever seen its
/// prompts so needs it around a user's message too.
struct PromptFrame {
  bool is_empty() const { return prefix.empty() && suffix.empty(); }
  /// Whether `message` has the frame already, whatever its white space.
  bool surrounds(std::string_view message) const;
  /// What `surrounds` looks for at each end. If both are empty, no message has the frame.
  std::string_view opening() const;
  std::string_view closing() const;
  /// Frames each of the user's messages that lacks it.
  void put_around(std::span<ChatMessage> messages) const;

  bool operator==(const PromptFrame&) const = default;

  std::string prefix;
  std::string suffix;
};

}  // namespace graft
