#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace graft {

struct Turn {
  /// "system", "user" or "assistant".
  std::string role;
  std::string content;
};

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

  /// In Go's template language, over Ollama's variables.
  std::string go_template() const;

 private:
  enum class SystemPlace : std::uint8_t { AsGiven, BeforeLastTurn, Nowhere };

  bool learn(const PromptRenderer& render, std::span<const Turn> given);
  std::vector<Turn> arranged(std::span<const Turn> turns) const;
  /// What `go_template` gives.
  std::string render(std::span<const Turn> turns) const;

  /// By the roles before and after, of which an empty one is the start or the end.
  std::map<std::pair<std::string, std::string>, std::string> gaps_;
  /// The roles whose content loses its outer white space.
  std::set<std::string> trimmed_;
  SystemPlace system_place_ = SystemPlace::AsGiven;
};

}  // namespace graft
