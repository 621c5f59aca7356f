#include "chat/printed_parts.h"

#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include "base/strings.h"
#include "base/utf8.h"
#include "chat/chat_messages.h"
#include "chat/conversation/field_names.h"
#include "platform/error.h"

namespace graft {
namespace {

struct KindNames {
  std::string_view flag;
  std::string_view noun;
  std::string_view caveat;
};

constexpr std::array<KindNames, kPartKinds> kKindNames = {{
    {"system", "system messages", "the chat template leaves out a system message"},
    {"tools", "`tools`", "the chat template leaves out `tools`"},
    {"text", "text", "the chat template leaves out a message's text"},
    {"reasoning", "reasoning", "the chat template leaves out reasoning"},
    {"calls", "tool calls", "the chat template leaves out a tool call"},
    {"results", "tool results", "the chat template leaves out a tool's result"},
}};

const KindNames& names_of(PartKind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

enum Slot : std::uint8_t { OwnReasoning, TaggedReasoning, Content, FirstCall };
constexpr std::size_t kToolsMessage = kMaxMessages + 1;

// Digits survive every filter that templates use.
constexpr std::string_view kStandInPrefix = "7305918264";
constexpr std::size_t kStandInBytes = kStandInPrefix.size() + 12;

std::string stand_in(std::size_t message, std::size_t slot) {
  return fmt::format("{}{:04}{:08}", kStandInPrefix, message, slot);
}

/// Calls `visit(name, value, slot)` for the extras that hold calls or tools.
template <class Message, class Visit>
void for_native_fields(Message& message, const Visit& visit) {
  std::size_t slot = FirstCall + message.calls.size();
  for (auto field = message.extras.begin(); field != message.extras.end(); ++field) {
    if (message_names().find(field.key()).meaning != Meaning::Native || field->empty() ||
        *field == "") {
      continue;
    }
    visit(field.key(), *field, slot++);
  }
}

bool is_word_byte(char byte) {
  return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

/// Finds strings in a rendering, each usually after the one before.
class TextCursor {
 public:
  TextCursor(std::string_view text, std::size_t at)
      : text_(text), at_(std::min(at, text.size())), budget_(kPasses * text.size() + kSpareBytes) {}

  /// A short string counts only as a word of its own, since it could be part of any other.
  bool next(std::string_view part) {
    constexpr std::size_t kDistinctBytes = 16;
    for (std::size_t at = find_text(text_, part, at_); at != kAbsent;
         at = find_text(text_, part, at + 1)) {
      const std::size_t end = at + part.size();
      const bool joins =
          (at > 0 && is_word_byte(text_[at - 1]) && is_word_byte(part.front())) ||
          (end < text_.size() && is_word_byte(text_[end]) && is_word_byte(part.back()));
      if (joins && part.size() < kDistinctBytes) continue;
      at_ = end;
      return true;
    }
    return false;
  }

  /// Whether the words of `part` are there, however it was escaped or trimmed. Tags and switches
  /// such as /no_think speak to the template, which may take them out.
  bool has_words(std::string_view part) {
    constexpr std::size_t kLongestTag = 16;
    for (std::size_t begin = 0; begin < part.size();) {
      const std::string_view rest = part.substr(begin);
      const std::size_t tag_end = rest.substr(0, kLongestTag).find_first_of("> ");
      std::size_t size = 1;
      if (rest[0] == '<' && tag_end != kAbsent && rest[tag_end] == '>') {
        size = tag_end;
      } else if (rest[0] == '/') {
        while (size < rest.size() && (is_word_byte(rest[size]) || rest[size] == '_')) ++size;
      } else if (is_word_byte(rest[0])) {
        while (size < rest.size() && is_word_byte(rest[size])) ++size;
        if (!anywhere(rest.substr(0, size))) return false;
      } else if ((rest[0] & 0x80) != 0) {
        const utf8::Character character = utf8::character_at(rest, 0);
        size = character.size;
        if (is_letter(character.code) && !anywhere(rest.substr(0, size)) && !anywhere("\\u")) {
          return false;
        }
      }
      begin += size;
    }
    return true;
  }

  bool has_values(const Json& values) {
    if (values.is_string()) return has_words(values.get_ref<const std::string&>());
    if (values.is_number_integer()) return anywhere(values.dump());
    return !values.is_structured() ||
           std::all_of(values.begin(), values.end(),
                       [&](const Json& item) { return has_values(item); });
  }

  void advance_to(const TextCursor& other) {
    at_ = std::max(at_, other.at_);
    budget_ = other.budget_;
  }

 private:
  static constexpr std::size_t kAbsent = std::string_view::npos;
  static constexpr std::size_t kPasses = 64;
  static constexpr std::size_t kSpareBytes = std::size_t{1} << 20;

  /// Not one of Unicode's spaces, which `trim` removes.
  static bool is_letter(char32_t code) {
    return code > 0xA0 && code != 0x1680 && code != 0x3000 && (code < 0x2000 || code > 0x205F);
  }

  // Words that keep coming out of order are not followed for ever, so that time stays linear.
  bool anywhere(std::string_view word) {
    if (budget_ == 0) return true;
    std::size_t at = find_text(text_, word, at_);
    std::size_t scanned = std::min(at, text_.size()) - at_;
    if (at == kAbsent) {
      at = find_text(text_, word, 0);
      scanned += std::min(at, text_.size());
    }
    budget_ -= std::min(budget_, scanned);
    if (at != kAbsent) at_ = at + word.size();
    return at != kAbsent;
  }

  std::string_view text_;
  std::size_t at_;
  std::size_t budget_;
};

bool stand_in_order(std::span<const ChatPart> parts, std::string_view text, std::size_t from) {
  TextCursor cursor(text, from);
  return std::ranges::all_of(parts, [&](const ChatPart& part) {
    if (part.text.empty() || !cursor.next(part.text)) return false;
    if (part.kind != PartKind::Calls) return true;
    TextCursor arguments = cursor;
    const bool found = arguments.has_values(*part.values);
    cursor.advance_to(arguments);
    return found;
  });
}

std::string_view beginning_of(std::string_view text) {
  constexpr std::size_t kQuotedBytes = 60;
  text = text.substr(0, std::min(text.find('\n'), kQuotedBytes));
  return text.substr(0, utf8::valid_prefix(text));
}

}  // namespace

std::string_view flag_name(PartKind kind) { return names_of(kind).flag; }

std::string_view loss_caveat(PartKind kind) { return names_of(kind).caveat; }

void list_parts(const ChatMessage& message, std::size_t index, std::vector<ChatPart>& parts) {
  const auto add = [&](PartKind kind, Slot slot, std::string_view text, const Json* values) {
    text = trim_space(text);
    if (!text.empty()) parts.push_back({kind, index, slot, text, values});
  };
  const std::string& content = message.content.text;
  if (message.speaker == Speaker::Assistant) {
    const Reasoned tagged = split_reasoning(content);
    if (tagged.reasoning != trim_space(message.reasoning.text)) {
      add(PartKind::Reasoning, OwnReasoning, message.reasoning.text, nullptr);
    }
    add(PartKind::Reasoning, TaggedReasoning, tagged.reasoning, nullptr);
    add(PartKind::Text, Content, tagged.answer, nullptr);
  } else if (message.speaker == Speaker::Tool) {
    add(PartKind::Results, Content, content, message.result.is_null() ? nullptr : &message.result);
  } else {
    add(message.speaker == Speaker::User ? PartKind::Text : PartKind::System, Content, content,
        nullptr);
  }
  for (std::size_t slot = FirstCall; const ChatCall& call : message.calls) {
    parts.push_back({PartKind::Calls, index, slot++, call.name, &call.arguments});
  }
  for_native_fields(message, [&](const std::string& name, const Json& value, std::size_t slot) {
    const PartKind kind = fold_name(name) == "functioncalls" ? PartKind::Calls : PartKind::Tools;
    parts.push_back({kind, index, slot, "", &value});
  });
}

ChatMessage with_stand_ins(ChatMessage message, std::size_t index) {
  if (!trim_space(message.reasoning.text).empty()) {
    message.reasoning = {stand_in(index, OwnReasoning)};
  }
  Reasoned parts = {.answer = trim_space(message.content.text)};
  if (message.speaker == Speaker::Assistant) parts = split_reasoning(message.content.text);
  std::string content = parts.answer.empty() ? "" : stand_in(index, Content);
  if (!parts.reasoning.empty()) {
    content = fmt::format("{}\n{}\n{}\n\n{}", kBeginReasoning, stand_in(index, TaggedReasoning),
                          kEndReasoning, content);
  }
  if (message.result.is_object()) message.result = {{"key", content}};
  if (message.result.is_array()) message.result = Json::array({{{"key", content}}});
  message.content = {std::move(content)};
  for (std::size_t slot = FirstCall; ChatCall & call : message.calls) {
    call.name = stand_in(index, slot++);
  }
  for_native_fields(message, [&](const std::string& /*name*/, Json& value, std::size_t slot) {
    const Json tool = {{"type", "function"}, {"function", {{"name", stand_in(index, slot)}}}};
    value = value.is_string() ? Json(stand_in(index, slot)) : Json::array({tool});
  });
  return message;
}

// A user may well say a tool's name, but hardly its description.
std::vector<ChatPart> list_tools(const Json& tools) {
  constexpr std::size_t kDistinctBytes = 8;
  static const Json kNoValues;
  std::vector<ChatPart> parts;
  for (std::size_t slot = 0; slot < tools.size(); ++slot) {
    const auto function = tools[slot].find("function");
    if (function == tools[slot].end()) continue;
    const auto described = function->find("description");
    std::string_view text;
    if (described != function->end() && described->is_string()) {
      text = trim_space(described->get_ref<const std::string&>());
    }
    parts.push_back({PartKind::Tools, kToolsMessage, slot,
                     text.size() < kDistinctBytes ? std::string_view() : text, &kNoValues});
  }
  return parts;
}

Json with_stand_ins(Json tools) {
  for (std::size_t slot = 0; Json & tool : tools) {
    if (tool.contains("function")) tool["function"]["name"] = stand_in(kToolsMessage, slot);
    ++slot;
  }
  return tools;
}

bool prints_stand_in(std::string_view text, const ChatPart& part) {
  return text.find(stand_in(part.message, part.slot)) != std::string_view::npos;
}

std::vector<ChatPart> find_unprinted(std::span<const ChatPart> parts, std::string_view text,
                                     std::size_t from, FunctionRef<std::string()> stand_ins) {
  if (stand_in_order(parts, text, from)) return {};
  const std::string shape = stand_ins();
  std::unordered_set<std::string_view> placed;
  for (std::size_t at = 0; (at = shape.find(kStandInPrefix, at)) != std::string::npos; ++at) {
    placed.insert(std::string_view(shape).substr(at, kStandInBytes));
  }
  TextCursor cursor(text, from);
  std::vector<ChatPart> lost;
  for (const ChatPart& part : parts) {
    const bool printed =
        placed.contains(stand_in(part.message, part.slot)) &&
        (part.values != nullptr ? cursor.has_values(*part.values) : cursor.has_words(part.text));
    if (!printed) lost.push_back(part);
  }
  return lost;
}

std::string describe_loss(const ChatPart& part, const Conversation& conversation) {
  std::string place = "the tool";
  std::string quoted(part.text);
  if (part.message == kToolsMessage) {
    quoted = text_of(conversation.tools[part.slot]["function"].value("name", Json("")), "name");
  } else {
    constexpr std::array kSpeakers = {"the system message", "the developer's message", "the prompt",
                                      "the answer", "the result"};
    const ChatMessage& message = conversation.messages[part.message];
    place = message.number > 0 ? fmt::format("message {}", message.number)
                               : kSpeakers.at(static_cast<std::size_t>(message.speaker));
    if (part.slot >= FirstCall) {
      quoted += (quoted.empty() ? "" : " ") + dump_json(*part.values);
      place = part.slot - FirstCall < message.calls.size()
                  ? fmt::format("call {} of {}", part.slot - FirstCall + 1, place)
                  : "a field of " + place;
    } else if (message.speaker == Speaker::Assistant) {
      place = fmt::format("the {} of {}", names_of(part.kind).noun, place);
    }
  }
  return fmt::format("does not print {} here, so {} (`{}`) would be lost", names_of(part.kind).noun,
                     place, beginning_of(quoted));
}

}  // namespace graft
