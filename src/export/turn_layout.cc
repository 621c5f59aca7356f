#include "export/turn_layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "export/go_text.h"

namespace graft {
namespace {

constexpr const char* kSystem = "system";
constexpr const char* kUser = "user";
constexpr const char* kAssistant = "assistant";
/// Between roles that the template never puts next to each other.
constexpr const char* kUnknownGap = "\n\n";

// Go's templates have no function that trims, nor a subtraction.
constexpr std::string_view kGoTrim = R"({{- define "NAME" }}
  {{- if and . (le (slice . 0 1) " ") }}{{ template "NAME" slice . 1 }}
  {{- else if and . (le (slice . (len (slice . 1))) " ") }}{{ template "NAME" slice . 0 (len (slice . 1)) }}
  {{- else }})";

/// Defines a Go template that runs `body` on its argument, less the outer white space.
std::string go_on_trimmed(std::string_view name, std::string_view body) {
  return replace_all(kGoTrim, "NAME", name).append(body) + "\n  {{- end }}\n{{- end }}\n";
}

/// Prints `text`, unless the dot has `frame` already.
std::string go_unless_framed(const PromptFrame& frame, std::string_view text) {
  const std::string_view opening = frame.opening();
  const std::string_view closing = frame.closing();
  std::string print = "{{ " + go_literal(text) + " }}";
  if (opening.empty() && closing.empty()) return print;
  return fmt::format(
      "{{{{ if not (and (ge (len .) {}) (eq (slice . 0 {}) {}) (eq (slice . (len (slice . {}))) "
      "{})) }}}}{}{{{{ end }}}}",
      std::max(opening.size(), closing.size()), opening.size(), go_literal(opening), closing.size(),
      go_literal(closing), print);
}

/// A turn for each of the letters s, u and a. Its content is a number, which no filter changes.
std::vector<Turn> marked(std::string_view roles) {
  std::vector<Turn> turns;
  for (const char letter : roles) {
    const char* role = letter == 's' ? kSystem : letter == 'u' ? kUser : kAssistant;
    turns.push_back({role, fmt::format("7190{}284613", turns.size())});
  }
  return turns;
}

/// The same with `pattern` around each content.
std::vector<Turn> worded(std::string_view roles, std::string_view pattern) {
  std::vector<Turn> turns = marked(roles);
  for (Turn& turn : turns) turn.content = fmt::format(fmt::runtime(pattern), turn.content);
  return turns;
}

std::vector<Turn> with_reasoning(std::vector<Turn> turns) {
  for (Turn& turn : turns) {
    if (turn.role == kAssistant) turn.content.insert(0, "<think>\nFirst this.\n</think>\n\n");
  }
  return turns;
}

std::string_view trim(std::string_view text) {
  const auto is_blank = [](unsigned char letter) { return letter <= ' '; };
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

}  // namespace

bool learn_gaps(const std::string& text, std::span<const Turn> turns, Gaps& gaps) {
  Gaps seen;
  std::string last;
  std::size_t end = 0;
  for (const Turn& turn : turns) {
    const std::size_t start = text.find(turn.content);
    if (start == std::string::npos || start < end || start != text.rfind(turn.content)) {
      return false;
    }
    seen.try_emplace({last, turn.role}, text.substr(end, start - end));
    last = turn.role;
    end = start + turn.content.size();
  }
  seen.try_emplace({last, ""}, text.substr(end));
  gaps.merge(seen);
  return true;
}

std::string join_turns(std::span<const Turn> turns, const Gaps& gaps) {
  std::string text;
  std::string last;
  for (const Turn& turn : turns) {
    const auto gap = gaps.find({last, turn.role});
    text += gap == gaps.end() ? kUnknownGap : gap->second;
    text += turn.content;
    last = turn.role;
  }
  const auto ending = gaps.find({last, ""});
  return ending == gaps.end() ? text : text + ending->second;
}

std::string go_gaps(std::string_view name, const Gaps& gaps) {
  std::string text = fmt::format("{{{{- define \"{}\" }}}}\n", name);
  const char* keyword = "if";
  for (const auto& [roles, gap] : gaps) {
    text += fmt::format("  {{{{- {} eq . \"{}>{}\" }}}}{{{{ {} }}}}\n", keyword, roles.first,
                        roles.second, go_literal(gap));
    keyword = "else if";
  }
  // A conversation that ends with the assistant's words is continued.
  text += fmt::format("  {{{{- else if ne . \"assistant>\" }}}}{{{{ {} }}}}\n",
                      go_literal(kUnknownGap));
  return text + "  {{- end }}\n{{- end }}\n";
}

std::optional<TurnLayout> TurnLayout::derive(const PromptRenderer& render) {
  TurnLayout layout;
  if (!layout.learn(render, marked("u"))) return std::nullopt;
  const std::vector<Turn> probe = marked("suau");
  if (const std::optional<std::string> text = render(probe)) {
    const std::size_t system = text->find(probe[0].content);
    if (system == std::string::npos) {
      layout.system_place_ = SystemPlace::Nowhere;
    } else if (system > text->find(probe[2].content)) {
      layout.system_place_ = SystemPlace::BeforeLastTurn;
    }
  }
  // The usual conversations come first, since the first sight of a gap counts.
  for (const char* roles : {"uau", "su", "suau", "au", "sau", "uasu", "usu", "usau", "s"}) {
    layout.learn(render, marked(roles));
  }
  // Where the template refuses to begin so, Ollama still needs some text.
  const std::string opening = layout.gaps_.at({"", kUser});
  layout.gaps_.try_emplace({"", kSystem}, opening);
  layout.gaps_.try_emplace({"", kAssistant}, opening + layout.gaps_.at({kUser, ""}));

  for (const auto& [roles, place] : {std::pair("u", 0), {"su", 0}, {"uau", 1}}) {
    std::vector<Turn> turns = marked(roles);
    const std::optional<std::string> plain = render(turns);
    turns[place].content = fmt::format(" \n{}\n ", turns[place].content);
    if (plain && plain == render(turns)) layout.trimmed_.insert(turns[place].role);
  }
  return layout;
}

bool TurnLayout::learn(const PromptRenderer& render, std::span<const Turn> given) {
  const std::optional<std::string> text = render(given);
  return text && learn_gaps(*text, arranged(given), gaps_);
}

std::vector<Turn> TurnLayout::arranged(std::span<const Turn> turns) const {
  std::vector<Turn> result;
  std::string system;
  for (const Turn& turn : turns) {
    if (turn.role == kSystem && system_place_ != SystemPlace::AsGiven) {
      system += (system.empty() ? "" : "\n\n") + turn.content;
      continue;
    }
    if (&turn == &turns.back() && !system.empty() && system_place_ != SystemPlace::Nowhere) {
      result.push_back({kSystem, system});
    }
    result.push_back(turn);
  }
  return result;
}

std::string TurnLayout::render(std::span<const Turn> turns) const {
  std::vector<Turn> printed = arranged(turns);
  for (Turn& turn : printed) {
    if (trimmed_.contains(turn.role)) turn.content = std::string(trim(turn.content));
  }
  return join_turns(printed, gaps_);
}

std::vector<std::string> TurnLayout::differences(const PromptRenderer& render_original) const {
  constexpr std::string_view kWords = "Say \"{}\" & <b>Größe</b>,\n\nTHEN {{{{ stop }}}}.";
  const std::array<std::pair<const char*, std::vector<Turn>>, 7> probes = {{
      {"a single question", worded("u", kWords)},
      {"a system message", worded("su", kWords)},
      {"several turns", worded("uauauau", kWords)},
      {"several turns after a system message", worded("suauau", kWords)},
      {"a system message after the first turn", worded("uasuau", kWords)},
      {"white space around a message", worded("uau", "\n {}\t\n\n")},
      {"reasoning in earlier answers", with_reasoning(marked("uau"))},
  }};
  std::vector<std::string> kinds;
  for (const auto& [kind, turns] : probes) {
    const std::optional<std::string> wanted = render_original(turns);
    if (wanted && *wanted != render(turns)) kinds.emplace_back(kind);
  }
  return kinds;
}

std::string TurnLayout::go_definitions() const {
  std::string text = trimmed_.empty() ? "" : go_on_trimmed("trimmed", "{{ . }}");
  if (!frame_.is_empty()) {
    // A template that trims the message trims the frame's outer ends.
    const std::string whole = frame_.prefix + "?" + frame_.suffix;
    const std::string_view kept = trimmed_.contains(kUser) ? trim(whole) : whole;
    const std::size_t field = frame_.prefix.size() - (kept.data() - whole.data());
    text += go_on_trimmed("prefix", go_unless_framed(frame_, kept.substr(0, field)));
    text += go_on_trimmed("suffix", go_unless_framed(frame_, kept.substr(field + 1)));
  }
  return text + go_gaps("between", gaps_);
}

std::string TurnLayout::go_content(const std::string& role, std::string_view value) const {
  const auto call = [&](std::string_view name) {
    return fmt::format("{{{{ template \"{}\" {} }}}}", name, value);
  };
  const std::string content =
      trimmed_.contains(role) ? call("trimmed") : fmt::format("{{{{ {} }}}}", value);
  return role == kUser && !frame_.is_empty() ? call("prefix") + content + call("suffix") : content;
}

std::string TurnLayout::go_body() const {
  std::string text = R"({{- $last := "" }}
{{- range $i, $_ := .Messages }}
)";
  const bool moves_system = system_place_ != SystemPlace::AsGiven;
  if (moves_system) text += "  {{- if ne .Role \"system\" }}\n";
  if (system_place_ == SystemPlace::BeforeLastTurn) {
    text += fmt::format(R"(  {{{{- if and $.System (eq (len (slice $.Messages $i)) 1) }}}}
    {{{{- template "between" print $last ">system" }}}}{}{{{{ $last = "system" }}}}
  {{{{- end }}}}
)",
                        go_content(kSystem, "$.System"));
  }
  text += "  {{- template \"between\" print $last \">\" .Role }}\n";
  const char* keyword = "if";
  for (const char* role : {kSystem, kUser, kAssistant}) {
    text += fmt::format("  {{{{- {} eq .Role \"{}\" }}}}{}\n", std::exchange(keyword, "else if"),
                        role, go_content(role, ".Content"));
  }
  text += "  {{- else }}{{ .Content }}\n  {{- end }}\n";
  text += "  {{- $last = .Role }}\n";
  if (moves_system) text += "  {{- end }}\n";
  return text + "{{- end }}\n{{- template \"between\" print $last \">\" }}";
}

}  // namespace graft
