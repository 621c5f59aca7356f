#include "data/restatements.h"

#include <algorithm>

#include "base/json.h"
#include "base/strings.h"
#include "chat/chat_messages.h"

namespace graft {
namespace {

/// Whether `answer` ends `text`, but for an end token. A passage merely mentions its answer.
bool ends_in(std::string_view text, std::string_view answer) {
  constexpr std::size_t kLongestEnding = 48;
  std::size_t at = text.size() - std::min(text.size(), answer.size() + kLongestEnding);
  for (; (at = find_text(text, answer, at)) != std::string_view::npos; ++at) {
    const std::string_view rest = trim_space(text.substr(at + answer.size()));
    if (rest.empty() || rest.starts_with('<') || rest.starts_with('[')) return true;
  }
  return false;
}

}  // namespace

void dismiss_restatements(FieldSet& fields, std::span<const std::string_view> said,
                          std::string_view question, std::string_view answer) {
  // Real rows repeat a few fields, and a search for each of very many would be quadratic.
  constexpr int kMaxSearchedFields = 32;
  int searched = 0;
  fields.dismiss_if([&](const NamedValue& field) {
    const Meaning meaning = field.entry.meaning;
    const bool asks = meaning >= Meaning::System && meaning <= Meaning::Text;
    const bool answers = meaning == Meaning::Answer || meaning == Meaning::Reasoning;
    if ((!asks && !answers) || field.value->is_structured() || ++searched > kMaxSearchedFields) {
      return false;
    }
    const std::string whole = text_of(*field.value, field.name);
    const std::string_view text = trim_space(whole);
    if (answers) return contains(answer, text);
    const bool may_be_whole = meaning == Meaning::Text || field.entry.spelling == "prompt";
    if (may_be_whole && !question.empty() && contains(text, trim_space(question)) &&
        ends_in(text, split_reasoning(answer).answer)) {
      return true;
    }
    return std::ranges::any_of(said, [&](std::string_view own) { return contains(own, text); });
  });
}

}  // namespace graft
