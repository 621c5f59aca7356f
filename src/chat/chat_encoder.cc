#include "chat/chat_encoder.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/strings.h"
#include "platform/error.h"

namespace graft {
namespace {

// Digits survive every filter that templates use. The lone 9 keeps a mark from overlapping itself.
std::string mark_absent_from(const std::vector<ChatMessage>& messages) {
  std::string text;
  for (const ChatMessage& message : messages) {
    text += message.content.text + message.reasoning.text + message.name + message.call_id;
    text += dump_json(message.extras);
    for (const ChatCall& call : message.calls) {
      text += call.id + call.name + dump_json(call.arguments);
    }
  }
  for (std::uint64_t seed = 0;; ++seed) {
    std::string mark = fmt::format("9{:022o}", hash_text(text, seed));
    if (text.find(mark) == std::string_view::npos) return mark;
  }
}

// Just after the spelling's first character, so that the template cannot recognise the token.
std::size_t place_for_mark(std::string_view text, TextRange spelling) {
  std::size_t place = std::min(text.find_first_not_of(" \t\r\n", spelling.begin), spelling.end - 1);
  ++place;
  while (place < text.size() && (text[place] & 0xC0) == 0x80) ++place;
  return place;
}

}  // namespace

bool begins_with(std::span<const TokenId> tokens, std::span<const TokenId> prefix) {
  return tokens.size() >= prefix.size() && std::equal(prefix.begin(), prefix.end(), tokens.begin());
}

ChatEncoder::ChatEncoder(const Tokenizer& tokenizer, std::span<const TokenId> stop_tokens,
                         Messages& messages)
    : tokenizer_(tokenizer) {
  for (ChatMessage& message : messages) {
    if (message.speaker == Speaker::User || message.speaker == Speaker::Tool) {
      for (std::string* text : {&message.content.text, &message.name, &message.call_id}) {
        mark_spellings(*text, {}, messages);
      }
      for (Json* value : {&message.result, &message.extras}) mark_spellings(*value, {}, messages);
    } else if (message.speaker == Speaker::Assistant && !stop_tokens.empty()) {
      for (Passage* passage : {&message.content, &message.reasoning}) {
        mark_spellings(passage->text, stop_tokens, messages);
      }
      for (ChatCall& call : message.calls) mark_spellings(call.arguments, stop_tokens, messages);
    }
  }
}

void ChatEncoder::mark_spellings(Json& value, std::span<const TokenId> only,
                                 const Messages& messages) {
  if (value.is_string()) {
    mark_spellings(value.get_ref<std::string&>(), only, messages);
  } else if (value.is_array()) {
    for (Json& item : value) mark_spellings(item, only, messages);
  } else if (value.is_object()) {
    Json::object_t object;
    Json::object_t::Container& fields = object;
    fields.reserve(value.size());
    for (auto& [key, item] : value.get_ref<Json::object_t&>()) {
      mark_spellings(item, only, messages);
      std::string marked_key = key;
      mark_spellings(marked_key, only, messages);
      fields.emplace_back(std::move(marked_key), nullptr);
    }
    // Only now, since choosing the mark reads all the messages. Copies would multiply by depth.
    for (std::size_t i = 0; Json & item : value) fields[i++].second = std::move(item);
    value = std::move(object);
  }
}

void ChatEncoder::mark_spellings(std::string& text, std::span<const TokenId> only,
                                 const Messages& messages) {
  const auto spells_one = [&](std::string_view stretch) {
    return only.empty() || std::ranges::any_of(only, [&](TokenId id) {
             return contains(stretch, tokenizer_.token(id));
           });
  };
  if (text.empty() || !spells_one(text)) return;
  std::string result;
  std::size_t copied = 0;
  for (const TextRange spelling : tokenizer_.find_special(text)) {
    if (!spells_one(std::string_view(text).substr(spelling.begin, spelling.end - spelling.begin))) {
      continue;
    }
    if (mark_.empty()) mark_ = mark_absent_from(messages);
    const std::size_t place = place_for_mark(text, spelling);
    result.append(text, copied, place - copied).append(mark_);
    copied = place;
  }
  if (copied > 0) text = std::move(result.append(text, copied));
}

std::string ChatEncoder::unmarked(std::string_view text) const {
  return replace_all(text, mark_, "");
}

std::vector<TokenId> ChatEncoder::encode_marked(std::string_view text) const {
  if (mark_.empty()) return tokenizer_.encode(text);
  std::string clean;
  std::vector<TextRange> literal;
  for (std::size_t at = text.find(mark_); at != std::string_view::npos; at = text.find(mark_)) {
    clean += text.substr(0, at);
    if (at > 0) literal.push_back({clean.size() - 1, clean.size()});
    text.remove_prefix(at + mark_.size());
  }
  clean += text;
  return tokenizer_.encode(clean, {.literal = literal});
}

// A special token cuts the text in two parts that are tokenised apart, so work can resume at one.
std::vector<TokenId> ChatEncoder::encode(std::string_view text) {
  if (!text.starts_with(known_)) {
    known_.clear();
    known_tokens_.clear();
    resume_ = 0;
  }
  const std::string_view rest = text.substr(resume_);
  const std::vector<TokenId> fresh = encode_marked(rest);
  std::vector<TokenId> tokens = known_tokens_;
  tokens.insert(tokens.end(), fresh.begin(), fresh.end());

  const std::vector<TextRange> specials = tokenizer_.find_special(rest);
  if (specials.empty() || specials.back().begin == 0) return tokens;
  const std::vector<TokenId> tail = encode_marked(rest.substr(specials.back().begin));
  if (!tail.empty() && tokenizer_.is_special(tail.front()) && tail.size() <= fresh.size() &&
      std::equal(tail.rbegin(), tail.rend(), fresh.rbegin())) {
    known_ = text.substr(0, resume_ + specials.back().end);
    resume_ += specials.back().begin;
    known_tokens_.assign(tokens.begin(), tokens.end() - static_cast<std::ptrdiff_t>(tail.size()));
  }
  return tokens;
}

std::vector<TokenId> ChatEncoder::encode_answer(const std::string& prompt,
                                                const std::vector<TokenId>& prompt_tokens,
                                                const std::string& answer) {
  const std::vector<TokenId> whole = encode(prompt + answer);
  if (begins_with(whole, prompt_tokens)) {
    return {whole.begin() + std::ssize(prompt_tokens), whole.end()};
  }
  // A token spans the boundary. A served prompt never has it, so the answer starts a new one.
  return encode_mid_text(answer);
}

// Some tokenizers put a space before a text. Text that follows other text must not get it.
std::vector<TokenId> ChatEncoder::encode_mid_text(const std::string& text) const {
  const std::string lead = "\x01";
  const std::vector<TokenId> lead_tokens = tokenizer_.encode(lead);
  if (lead_tokens.size() > 1) {
    const std::vector<TokenId> all = encode_marked(lead + text);
    if (begins_with(all, lead_tokens)) return {all.begin() + std::ssize(lead_tokens), all.end()};
  }
  return encode_marked(text);
}

}  // namespace graft
