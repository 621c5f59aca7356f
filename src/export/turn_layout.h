#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "chat/prompt_frame.h"

namespace graft {

struct Turn {
  /// "system", "user" or "assistant".
  std::string role;
  std::string content;
};

/// The text between turns, by the roles before and after. An empty role is the start or the end.
using Gaps = std::map<std::pair<std::string, std::string>, std::string>;

/// Adds the gaps that `text` has between `turns`, unless they are known. Gives false, and adds
/// none, if it does not have each turn once and in order.
bool learn_gaps(const std::string& text, std::span<const Turn> turns, Gaps& gaps);
std::string join_turns(std::span<const Turn> turns, const Gaps& gaps);
/// The definition of a Go template that prints the gap for "BEFORE>AFTER".
std::string go_gaps(std::string_view name, const Gaps& gaps);

/// A conversation's text, up to where the assistant answers. Nothing if the template refuses it.
using PromptRenderer = std::function<std::optional<std::string>(std::span<const Turn>)>;

/// A chat template reduced to the text that it puts between messages, which is a form that another
/// template language can hold.
class TurnLayout {
 public:
  /// Learns it by rendering a few conversations. Nothing if even one question does not show.
  static std::optional<TurnLayout> derive(const PromptRenderer& render);

  /// The kinds of conversation, other than those it was learnt from, for which it differs.
  std::vector<std::string> differences(const PromptRenderer& render) const;

  /// Has the Go template put `frame` around the user's messages.
  void set_frame(PromptFrame frame) { frame_ = std::move(frame); }

  /// In Go's template language, over Ollama's variables.
  std::string go_template() const { return go_definitions() + go_body(); }
  std::string go_definitions() const;
  std::string go_body() const;
  /// Prints `value` as the content of a turn of `role`.
  std::string go_content(const std::string& role, std::string_view value) const;

 private:
  enum class SystemPlace : std::uint8_t { AsGiven, BeforeLastTurn, Nowhere };

  bool learn(const PromptRenderer& render, std::span<const Turn> given);
  std::vector<Turn> arranged(std::span<const Turn> turns) const;
  /// What `go_template` gives.
  std::string render(std::span<const Turn> turns) const;

  Gaps gaps_;
  /// The roles whose content loses its outer white space.
  std::set<std::string> trimmed_;
  SystemPlace system_place_ = SystemPlace::AsGiven;
  PromptFrame frame_;
};

}  // namespace graft
