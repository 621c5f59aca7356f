#include "chat/turn_walk.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/strings.h"
#include "chat/chat_messages.h"
#include "chat/conversation/conversation.h"
#include "platform/error.h"
#include "tokenizer/tokenizer.h"

namespace graft {
namespace {

bool is_assistants(const ChatMessage& message) { return message.speaker == Speaker::Assistant; }

bool has_kind(std::span<const ChatPart> parts, PartKind kind) {
  return std::ranges::count(parts, kind, &ChatPart::kind) > 0;
}

void keep_first(Json& list, std::size_t count) { list.get_ref<Json::array_t&>().resize(count); }

/// The tokens' text, with a flag for each byte that is not trained.
class MaskedText {
 public:
  explicit MaskedText(std::string text) : text_(std::move(text)), masked_(text_.size()) {}

  /// Finds `stretch` of the passage's text after what was found before, and masks its share.
  bool mask(const Passage& passage, std::string_view stretch) {
    if (stretch.empty()) return true;
    const std::size_t at = find(stretch);
    if (at == std::string::npos) return false;
    const std::string_view whole = passage.text;
    const std::size_t first = stretch.data() - whole.data();
    for (const TextRange range : passage.untrained) {
      const std::size_t begin = std::clamp(range.begin, first, first + stretch.size());
      const std::size_t end = std::clamp(range.end, first, first + stretch.size());
      const std::string_view part = trim_space(whole.substr(begin, end - begin));
      if (part.empty()) continue;
      const auto offset = static_cast<std::ptrdiff_t>(at + (part.data() - stretch.data()));
      std::fill_n(masked_.begin() + offset, part.size(), true);
    }
    found_until_ = at + stretch.size();
    return true;
  }

  bool masks_any(std::size_t begin, std::size_t end) const {
    return std::count(masked_.begin() + begin, masked_.begin() + end, true) > 0;
  }

 private:
  // The template's own tags hold short words too, as <think> does.
  std::size_t find(std::string_view stretch) const {
    constexpr std::size_t kLongestTag = 16;
    std::size_t at = find_text(text_, stretch, found_until_);
    while (at != std::string::npos && stretch.size() < kLongestTag) {
      const std::size_t near = at - std::min(at - found_until_, kLongestTag);
      const std::string_view before = std::string_view(text_).substr(near, at - near);
      const std::size_t edge = before.find_last_of("<> \n");
      if (edge == std::string::npos || before[edge] != '<') break;
      at = find_text(text_, stretch, at + 1);
    }
    return at;
  }

  std::string text_;
  std::vector<bool> masked_;
  std::size_t found_until_ = 0;
};

/// The labels of `tokens`, which are `turn` as its template wrote it. A token that has any of an
/// untrained stretch's text, other than white space at its ends, is not trained. Throws InputError
/// if such a stretch cannot be found.
std::vector<TokenId> labels_of(const ChatMessage& turn, std::span<const TokenId> tokens,
                               const Tokenizer& tokenizer) {
  std::vector<TokenId> labels(tokens.begin(), tokens.end());
  if (tokens.empty() || (turn.content.untrained.empty() && turn.reasoning.untrained.empty())) {
    return labels;
  }
  std::string bytes;
  std::vector<std::size_t> starts = {0};
  for (const TokenId token : tokens)
    starts.push_back((bytes += tokenizer.token_bytes(token)).size());
  MaskedText text(std::move(bytes));
  const auto mask = [&](const Passage& passage) {
    const Reasoned parts = split_reasoning(passage.text);
    return text.mask(passage, trim_space(passage.text)) ||
           (text.mask(passage, parts.reasoning) && text.mask(passage, parts.answer)) ||
           passage.untrained.empty();
  };
  if (!mask(turn.reasoning) || !mask(turn.content)) {
    fail_input(
        "message {}: the chat template or the tokenizer changes its text, so a mask on part of it "
        "cannot be placed; mask the whole turn",
        turn.number);
  }
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (text.masks_any(starts[i], starts[i + 1])) labels[i] = kNoLabel;
  }
  return labels;
}

}  // namespace

TurnWalk::TurnWalk(WalkSetting setting, Conversation conversation, RowUse use, Caveats& caveats)
    : setting_(std::move(setting)),
      conversation_(std::move(conversation)),
      use_(use),
      caveats_(caveats),
      encoder_(setting_.tokenizer, setting_.stop_tokens, conversation_.messages) {
  setting_.variables["tools"] = conversation_.tools;
  opening_ =
      std::find_if(messages().begin() + 1, messages().end(), is_assistants) - messages().begin();
  restart();
}

void TurnWalk::restart() {
  setting_.variables["messages"].clear();
  resumed_ = opening_;
  passed_ = checked_ = 0;
  prompt_text_.clear();
}

void TurnWalk::pass(std::size_t count) {
  Json& window = setting_.variables["messages"];
  for (; passed_ < count; ++passed_) {
    window.push_back(setting_.dialect.style().write(messages()[passed_]));
  }
}

Json TurnWalk::stand_in_variables(std::size_t end) const {
  Json variables = setting_.variables;
  Json& window = variables["messages"] = Json::array();
  for (std::size_t index = 0; index < end; index = index + 1 == opening_ ? resumed_ : index + 1) {
    window.push_back(setting_.dialect.style().write(with_stand_ins(messages()[index], index)));
  }
  return variables;
}

std::string TurnWalk::stand_in_prompt(std::size_t end) const {
  Json variables = stand_in_variables(end);
  return setting_.dialect.render(variables, true);
}

// Templates drop some parts as a conversation goes on, and so they do when it is served.
bool TurnWalk::is_printed_at_first(const ChatPart& part) const {
  std::size_t end = part.message + 1;
  while (end < passed_ && !is_assistants(messages()[end])) ++end;
  return end < passed_ && !prints_stand_in(stand_in_prompt(passed_), part) &&
         prints_stand_in(stand_in_prompt(end), part);
}

void TurnWalk::check_context(std::size_t from) {
  if (checked_ == 0) {
    const auto stand_ins = [&] {
      Json variables = setting_.variables;
      variables["tools"] = with_stand_ins(conversation_.tools);
      return setting_.dialect.render(variables, true);
    };
    const std::vector<ChatPart> tools = list_tools(conversation_.tools);
    for (const ChatPart& tool : find_unprinted(tools, prompt_text_, 0, stand_ins)) lose(tool);
  }
  std::vector<ChatPart> parts;
  for (; checked_ < passed_; ++checked_) list_parts(messages()[checked_], checked_, parts);
  // What the assistant thought or remarked on the way to an earlier answer is not needed later.
  const auto is_aside = [&](const ChatPart& part) {
    return part.kind == PartKind::Reasoning ||
           (part.kind == PartKind::Text && !messages()[part.message].calls.empty());
  };
  if (use_ != RowUse::Training) std::erase_if(parts, is_aside);
  // Each second look is a rendering, and a template that ages this many parts ages all.
  constexpr int kMaxSecondLooks = 16;
  std::array<int, kPartKinds> looks{};
  for (const ChatPart& part :
       find_unprinted(parts, prompt_text_, from, [&] { return stand_in_prompt(passed_); })) {
    if (++looks.at(static_cast<std::size_t>(part.kind)) > kMaxSecondLooks) continue;
    if (part.kind != PartKind::Reasoning && !is_printed_at_first(part)) {
      lose(part);
    } else if (use_ == RowUse::Training) {
      caveats_.emplace_back(
          "the chat template leaves part of an earlier turn out of the prompt, as it does in "
          "serving");
    }
  }
}

std::vector<TokenId> TurnWalk::prompt(std::size_t index) {
  pass(index);
  std::string text = setting_.dialect.render(setting_.variables, true);
  const std::size_t shared = std::ranges::mismatch(text, prompt_text_).in1 - text.begin();
  prompt_text_ = std::move(text);
  check_context(shared);
  return encoder_.encode(prompt_text_);
}

TurnWalk::Written TurnWalk::write_answer(const std::vector<TokenId>& prompt_tokens) {
  const ChatDialect& dialect = setting_.dialect;
  const ChatMessage& turn = messages()[passed_];
  Written written{dialect.answer(setting_.variables, prompt_text_, turn, caveats_)};
  written.tokens = encoder_.encode_answer(prompt_text_, prompt_tokens, written.text);
  const std::string cut_off = dialect.end_turn(written.tokens, turn, caveats_);
  written.text.resize(written.text.size() - std::min(cut_off.size(), written.text.size()));
  std::vector<ChatPart> parts;
  list_parts(turn, passed_, parts);
  if (parts.empty() || (parts.back().kind == PartKind::Reasoning)) {
    caveats_.push_back(kEmptyAnswerCaveat);
  }
  written.lost = find_unprinted(parts, written.text, 0, [&] {
    Json variables = stand_in_variables(passed_);
    Caveats unheard;
    return dialect.answer(variables, dialect.render(variables, true), with_stand_ins(turn, passed_),
                          unheard);
  });
  if (!parts.empty() && written.lost.size() == parts.size()) written.tokens.clear();
  return written;
}

LabelledSequence TurnWalk::answer(const std::vector<TokenId>& prompt_tokens) {
  ChatMessage& turn = conversation_.messages[passed_];
  const std::size_t window = setting_.variables["messages"].size();
  std::optional<Written> written;
  try {
    written = write_answer(prompt_tokens);
  } catch (const InputError&) {
    if (reasoning_of(turn).empty()) throw;
  }
  // A template without room for reasoning may refuse it, or print the rest differently.
  if (!written || has_kind(written->lost, PartKind::Reasoning)) {
    keep_first(setting_.variables["messages"], window);
    if (!written) {
      // This throws the template's own error again, unless the reasoning was its cause.
      Json variables = setting_.variables;
      setting_.dialect.answer(variables, prompt_text_, without_reasoning(turn), caveats_);
    }
    lose({PartKind::Reasoning, passed_, 0, reasoning_of(turn)});
    turn = without_reasoning(std::move(turn));
    written = write_answer(prompt_tokens);
  }
  for (const ChatPart& part : written->lost) lose(part);
  checked_ = ++passed_;
  prompt_text_ += written->text;
  std::vector<TokenId> labels = labels_of(turn, written->tokens, setting_.tokenizer);
  return {std::move(written->tokens), std::move(labels)};
}

// The variable that makes room for the current turn's reasoning, if there is one.
std::string TurnWalk::way_to_reason() const {
  constexpr std::array kSwitches = {R"({"enable_thinking": true})", R"({"thinking": true})",
                                    R"({"reasoning_effort": "high"})"};
  const ChatMessage turn = with_stand_ins(messages()[passed_], passed_);
  for (const char* way : kSwitches) {
    Json variables = stand_in_variables(passed_);
    variables.update(parse_json(way, "a variable"));
    try {
      Caveats unheard;
      const std::string prompt = setting_.dialect.render(variables, true);
      if (contains(setting_.dialect.answer(variables, prompt, turn, unheard), reasoning_of(turn))) {
        return way;
      }
    } catch (const InputError&) {
      continue;
    }
  }
  return {};
}

void TurnWalk::lose(const ChatPart& part) const {
  if (setting_.may_drop[static_cast<std::size_t>(part.kind)]) {
    caveats_.push_back(loss_caveat(part.kind));
    return;
  }
  const std::string way = part.kind == PartKind::Reasoning ? way_to_reason() : "";
  fail_input("{} {}. {}, or accept the loss with @allow-dropped={}", setting_.dialect.name(),
             encoder_.unmarked(describe_loss(part, conversation_)),
             way.empty() ? spell_options("Pass another with @chat-template")
                         : format_message("Its generation prompt leaves no room for it: add "
                                          "@chat-template-kwargs='{}'",
                                          way),
             flag_name(part.kind));
}

std::size_t TurnWalk::window_size() const { return passed_ - std::min(passed_, resumed_); }

std::vector<TokenId> TurnWalk::shorten_window() {
  const ChatDialect& dialect = setting_.dialect;
  keep_first(setting_.variables["messages"], opening_);
  resumed_ = passed_ - 1;
  const ChatMessage& turn = messages()[resumed_];
  prompt_text_ = dialect.render(setting_.variables, true);
  std::vector<TokenId> tokens = encoder_.encode(prompt_text_);
  Caveats unheard;
  const std::string text = dialect.answer(setting_.variables, prompt_text_, turn, unheard);
  std::vector<TokenId> answer = encoder_.encode_answer(prompt_text_, tokens, text);
  dialect.end_turn(answer, turn, unheard);
  prompt_text_ += text;
  tokens.insert(tokens.end(), answer.begin(), answer.end());
  return tokens;
}

std::vector<TokenId> TurnWalk::whole_prompt(std::size_t index) {
  restart();
  pass(index);
  return encoder_.encode(setting_.dialect.render(setting_.variables, true));
}

TrainedTurn TurnWalk::comparable(std::size_t index, std::span<const TokenId> tokens) const {
  const ChatMessage& message = messages()[index];
  if (message.calls.empty())
    return {.answer = encoder_.unmarked(final_answer(message.content.text))};
  if (std::ranges::count(setting_.stop_tokens, tokens.back()) > 0) {
    tokens = tokens.first(tokens.size() - 1);
  }
  AnswerStream stream(setting_.tokenizer, setting_.dialect.channels());
  std::string text;
  for (const TokenId token : tokens) text += stream.push(token);
  Json calls = Json::array();
  for (const ChatCall& call : message.calls) {
    calls.push_back({{"name", call.name}, {"arguments", call.arguments}});
  }
  return {.answer = std::string(final_answer(text += stream.finish())),
          .calls = dump_json(calls),
          .syntax = setting_.dialect.habits().calls};
}

}  // namespace graft
