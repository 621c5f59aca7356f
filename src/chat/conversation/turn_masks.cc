#include "chat/conversation/turn_masks.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/strings.h"
#include "base/utf8.h"
#include "chat/chat_messages.h"
#include "platform/error.h"

namespace graft {
namespace {

void append_passage(Passage& passage, const Passage& more) {
  const std::size_t offset = passage.text.size();
  for (const TextRange range : more.untrained) {
    passage.untrained.push_back({offset + range.begin, offset + range.end});
  }
  passage.text += more.text;
}

bool trains_text(const Passage& passage) {
  const std::string_view text = passage.text;
  std::size_t begin = 0;
  for (const TextRange range : passage.untrained) {
    if (!trim_space(text.substr(begin, range.begin - begin)).empty()) return true;
    begin = range.end;
  }
  return !trim_space(text.substr(begin)).empty();
}

}  // namespace

std::optional<bool> switch_in(const NamedValue& mask) {
  const std::string word = lower_case(trim_space(text_of(*mask.value, mask.name)));
  if (word == "1" || word == "1.0" || word == "true") return true;
  if (word == "0" || word == "0.0" || word == "false") return false;
  return std::nullopt;
}

bool read_switch(const NamedValue& mask, const FieldAudit& audit) {
  if (const std::optional<bool> on = switch_in(mask)) return *on;
  const Json& value = *mask.value;
  // To ignore the field altogether would train the turns of weight 0.
  const bool is_positive = value.is_number() && value > 0;
  const std::string ignored_as = fmt::format("{}{}", is_positive ? "positive." : "", mask.name);
  if (is_positive && audit.ignores(ignored_as)) return true;
  fail_input(
      "its `{}` must be 0 or 1, not {:.40}, since a token is either trained or not. To {}, add "
      "@ignore-fields={}",
      mask.name, text_of(value, mask.name),
      is_positive ? "take all above 0 for 1" : "train as if no turn had it",
      shell_word(ignored_as));
}

void append_text(Passage& passage, std::string text, bool trained) {
  const std::size_t begin = passage.text.size();
  if (!trained && !text.empty()) passage.untrained.push_back({begin, begin + text.size()});
  passage.text = begin == 0 ? std::move(text) : std::move(passage.text) + text;
}

void extend_turn(ChatMessage& turn, ChatMessage more) {
  append_passage(turn.content, more.content);
  append_passage(turn.reasoning, more.reasoning);
  std::ranges::move(more.calls, std::back_inserter(turn.calls));
  if (turn.extras.is_null()) {
    turn.extras = std::move(more.extras);
  } else if (!more.extras.is_null()) {
    // An insertion would search the object.
    Json::object_t::Container& kept = turn.extras.get_ref<Json::object_t&>();
    for (auto& field : more.extras.get_ref<Json::object_t&>()) kept.push_back(std::move(field));
  }
}

void apply_offsets(const NamedValue& offsets, const FieldAudit& audit, ChatMessage& message) {
  const std::string& text = message.content.text;
  std::size_t characters = 0;
  std::size_t byte = 0;
  const auto byte_of = [&](std::size_t character) {
    for (; characters < character && byte < text.size(); ++characters) {
      byte += utf8::character_at(text, byte).size;
    }
    return byte;
  };
  std::vector<TextRange> untrained;
  std::size_t trained_until = 0;
  for (Json& stretch : unwrap_json(*offsets.value, offsets.name)) {
    if (!stretch.is_object() || !stretch["begin_offset"].is_number_unsigned() ||
        !stretch["end_offset"].is_number_unsigned() || stretch["train"].is_null()) {
      fail_input("each of `{}` needs `begin_offset`, `end_offset` and `train`", offsets.name);
    }
    const std::size_t first = stretch["begin_offset"];
    const std::size_t last = std::min(stretch["end_offset"].get<std::size_t>(), text.size());
    if (first < characters || last < first) {
      fail_input("the stretches in `{}` must be in order, within the text, and not overlap",
                 offsets.name);
    }
    const std::size_t begin = byte_of(first);
    const std::size_t end = byte_of(last + 1);
    if (!read_switch({"train", {}, &stretch["train"]}, audit)) continue;
    if (message.speaker != Speaker::Assistant) {
      fail_input("its `{}` asks to train it, but only the assistant's are trained", offsets.name);
    }
    if (begin > trained_until) untrained.push_back({trained_until, begin});
    trained_until = end;
  }
  if (trained_until < text.size()) untrained.push_back({trained_until, text.size()});
  message.content.untrained = std::move(untrained);
}

void mask_whole_turn(ChatMessage& message) {
  message.trained = false;
  for (Passage* passage : {&message.content, &message.reasoning}) {
    passage->untrained = {{0, passage->text.size()}};
  }
  for (ChatCall& call : message.calls) call.trained = false;
}

void settle_masks(ChatMessage& message) {
  const auto calls = std::ranges::count(message.calls, true, &ChatCall::trained);
  if (message.speaker != Speaker::Assistant) {
    message.trained = false;
  } else if (!message.calls.empty() || !trim_space(message.content.text).empty() ||
             !trim_space(message.reasoning.text).empty()) {
    message.trained = calls > 0 || trains_text(message.content) || trains_text(message.reasoning);
  }
  if (message.trained && calls < std::ssize(message.calls)) {
    fail_input(
        "message {}: a tool call is masked while the rest of its turn is not; mask the whole turn, "
        "or only its text",
        message.number);
  }
  if (message.trained) return;
  message.content.untrained.clear();
  message.reasoning.untrained.clear();
}

}  // namespace graft
