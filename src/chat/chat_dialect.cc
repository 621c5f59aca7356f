#include "chat/chat_dialect.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "base/strings.h"
#include "chat/chat_messages.h"
#include "platform/error.h"

namespace graft {

/// What a model writes around its reasoning.
struct ReasoningMarkup {
  std::string_view begin;
  std::string_view end;
  std::string_view empty_end;
};

namespace {

constexpr ReasoningMarkup kThinkTags = {"<think>\n", "\n</think>\n\n", "\n</think>\n\n"};
constexpr ReasoningMarkup kThoughtChannel = {"<|channel>thought\n", "\n<channel|>", "<channel|>"};

// Many templates are written for prompts alone, and print no reasoning although their models write
// it. It begins the answer, unless the generation prompt has closed that place.
void restore_reasoning(const ReasoningMarkup& markup, std::string_view prompt,
                       const ChatMessage& turn, std::string& text) {
  const std::string_view reasoning = reasoning_of(turn);
  const std::string_view begin = trim_space(markup.begin);
  const std::string_view end = trim_space(markup.end);
  if (reasoning.empty() || trim_space(prompt).ends_with(end)) return;
  if (const std::size_t closed = text.find(end); closed != std::string::npos) {
    const std::string_view block = trim_space(std::string_view(text).substr(0, closed));
    if (block.empty() || block == begin) text.insert(closed, reasoning);
  } else if (!contains(text, reasoning) ||
             contains(split_reasoning(turn.content.text).answer, reasoning)) {
    const bool is_open = trim_space(prompt).ends_with(begin);
    text.insert(0, fmt::format("{}{}{}", is_open ? "" : markup.begin, reasoning, markup.end));
  }
}

std::vector<ChatMessage> trial_exchange() {
  return {said_by(Speaker::User, kTrialQuestion), said_by(Speaker::Assistant, kTrialAnswer)};
}

std::string_view before(std::string_view text, std::string_view part) {
  return text.substr(0, text.rfind(part));
}

std::string_view after(std::string_view text, std::string_view part) {
  return contains(text, part) ? text.substr(text.rfind(part) + part.size()) : "";
}

std::optional<TokenId> first_end_token(std::span<const TokenId> tokens, const TextAssets& assets) {
  const auto found = std::ranges::find_first_of(tokens, assets.end_tokens);
  return found == tokens.end() ? std::nullopt : std::optional(*found);
}

CallSyntax syntax_of_trial_call(std::string_view turn, bool channels) {
  if (channels) {
    return contains(turn, "to=functions.trial_call") ? CallSyntax::Addressed : CallSyntax::Unknown;
  }
  const auto in_tags = [&](std::string_view call) {
    return contains(turn, fmt::format("{}\n{}\n{}", kBeginCall, call, kEndCall));
  };
  if (in_tags(R"({"name": "trial_call", "arguments": {"key": "value"}})")) {
    return CallSyntax::TaggedJson;
  }
  if (in_tags("<function=trial_call>\n<parameter=key>\nvalue\n</parameter>\n</function>")) {
    return CallSyntax::TaggedParameters;
  }
  // Only control tokens may come before it, not a list's bracket or a tag.
  const std::string_view bare = R"({"name": "trial_call", "parameters": {"key": "value"}})";
  const bool is_bare = contains(turn, bare) && trim_space(before(turn, bare)).ends_with("|>");
  return is_bare ? CallSyntax::BareJson : CallSyntax::Unknown;
}

}  // namespace

ChatDialect::ChatDialect(std::string_view source, std::string name, const TextAssets& assets,
                         const Json& variables)
    : template_(source, name),
      name_(std::move(name)),
      tokenizer_(assets.tokenizer),
      channels_(ChannelTokens::find(source, tokenizer_)),
      end_of_turn_(assets.eos) {
  style_ = MessageStyle(source, [&](const Json& own) {
    Json all = variables;
    all.update(own);
    return trial(std::move(all), own["add_generation_prompt"].get<bool>());
  });
  habits_.channels = channels_.has_value();
  if (contains(source, kBeginReasoning) || contains(source, kEndReasoning)) markup_ = &kThinkTags;
  if (contains(source, kEndThought)) markup_ = &kThoughtChannel;
  habits_.reasons = habits_.channels || markup_ != nullptr;
  const auto asked = trial(variables, {said_by(Speaker::User, kTrialQuestion)}, true);
  prompt_ending_ = trim_space(after(asked.value_or(""), kTrialQuestion));
  learn_end_of_turn(variables, assets);
  learn_tool_use(variables, assets);
}

std::string ChatDialect::render(Json& variables, bool generation_prompt) const {
  variables["add_generation_prompt"] = generation_prompt;
  return template_.render(variables);
}

// Gives nothing if the template refuses. It will say why when a real conversation is like this one.
std::optional<std::string> ChatDialect::trial(Json variables, bool prompt) const {
  try {
    return render(variables, prompt);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::optional<std::string> ChatDialect::trial(Json variables,
                                              const std::vector<ChatMessage>& messages,
                                              bool prompt) const {
  variables["messages"] = style_.write(messages);
  return trial(std::move(variables), prompt);
}

void ChatDialect::learn_end_of_turn(const Json& variables, const TextAssets& assets) {
  std::vector<ChatMessage> messages = trial_exchange();
  if (!trial(variables, messages)) {
    messages.insert(messages.begin(), said_by(Speaker::System, "Be brief."));
  }
  const std::optional<std::string> ended = trial(variables, messages);
  if (!ended) return;
  if (!contains(*ended, kTrialQuestion) || !contains(*ended, kTrialAnswer)) {
    fail_input("{} does not print the messages; @chat-template takes a Jinja chat template", name_);
  }
  messages.push_back(said_by(Speaker::User, kTrialOther));
  const std::string continued = trial(variables, messages).value_or("");
  std::vector<TokenId> closing = tokenizer_.encode(after(*ended, kTrialAnswer));
  const std::vector<TokenId> between =
      tokenizer_.encode(before(after(continued, kTrialAnswer), kTrialOther));

  const auto stops = [&](TokenId id) {
    return std::count(assets.end_tokens.begin(), assets.end_tokens.end(), id) > 0;
  };
  const auto is_control = [&](TokenId id) { return tokenizer_.is_special(id) || stops(id); };

  // What only the last turn gets ends the conversation, not the turn.
  const auto shared =
      std::mismatch(closing.begin(), closing.end(), between.begin(), between.end()).first;
  if (std::any_of(closing.begin(), shared, is_control)) closing.erase(shared, closing.end());
  const auto first = std::find_if(closing.begin(), closing.end(), is_control);
  if (first != closing.end()) {
    const auto last = std::find_if_not(first, closing.end(), is_control);
    const auto stop = std::find_if(first, last, stops);
    end_of_turn_ = stop != last ? *stop : *first;
    return;
  }
  // Some models end a turn by opening the next one.
  omits_end_of_turn_ = true;
  user_opener_ = first_end_token(between, assets);
  if (user_opener_) end_of_turn_ = user_opener_;
}

void ChatDialect::learn_tool_use(Json variables, const TextAssets& assets) {
  Conversation calling = trial_call();
  std::vector<ChatMessage>& messages = calling.messages;
  variables["tools"] = calling.tools;
  const auto written = [&] {
    return std::string(after(trial(variables, messages).value_or(""), kTrialQuestion));
  };
  if (user_opener_) {
    messages.push_back({.speaker = Speaker::Tool,
                        .content = {std::string(kTrialOther)},
                        .call_id = messages.back().calls.front().id});
    const std::string result = trial(variables, messages, true).value_or("");
    if (contains(result, kTrialOther)) {
      const std::string_view between = after(before(result, kTrialOther), "trial_call");
      tool_opener_ = first_end_token(tokenizer_.encode(between), assets);
    }
    messages.pop_back();
  }
  const auto offer = trial(variables, {messages.front()}, true);
  if (offer && !contains(*offer, "trial_tool")) return;
  // SmolLM3's template tells the model how to call, but prints no calls itself.
  if (!contains(written(), "trial_call")) {
    const std::string_view asks = "<tool_call>\n{\"name\": <function-name>, \"arguments\": ";
    if (contains(offer.value_or(""), asks)) habits_.calls = CallSyntax::TaggedJson;
    return;
  }
  habits_.calls = syntax_of_trial_call(written(), habits_.channels);
  ChatMessage& turn = messages.back();
  if (habits_.calls == CallSyntax::BareJson) {
    turn.content.text = kTrialAnswer;
    habits_.text_before_calls = contains(written(), kTrialAnswer);
  }
  turn.calls.push_back({turn.calls[0].id, "second_call", turn.calls[0].arguments});
  habits_.several_calls = contains(written(), "second_call");
}

std::string ChatDialect::answer(Json& variables, std::string_view prompt, const ChatMessage& turn,
                                Caveats& caveats) const {
  variables["messages"].push_back(style_.write(turn));
  std::string text = render(variables, false);
  if (text.starts_with(prompt)) {
    text.erase(0, prompt.size());
  } else {
    text = detached_answer(variables, prompt, turn, caveats);
  }
  if (markup_ != nullptr) restore_reasoning(*markup_, prompt, turn, text);
  return text;
}

// The finished turn does not begin with its own generation prompt: that prompt opens the reasoning,
// or the system message has moved. The prompt stays as it is served, and the answer is taken from
// where the template prints an assistant's content.
std::string ChatDialect::detached_answer(Json variables, std::string_view prompt,
                                         const ChatMessage& turn, Caveats& caveats) const {
  const auto ending_with = [&](const ChatMessage& last) {
    variables["messages"].back() = style_.write(last);
    return trial(variables, false).value_or("");
  };
  const std::string_view reasoning = reasoning_of(turn);
  std::string text;
  const std::string_view tail = trim_space(prompt);
  const bool opens_reasoning = markup_ != nullptr && tail.ends_with(trim_space(markup_->begin));
  if (opens_reasoning) {
    text = std::string(reasoning).append(reasoning.empty() ? markup_->empty_end : markup_->end);
    if (reasoning.empty()) {
      caveats.emplace_back(
          "the generation prompt opens reasoning that the answer does not have, so the model is "
          "trained to close it at once");
    }
  }
  const std::string whole = ending_with(opens_reasoning ? without_reasoning(turn) : turn);
  const std::string stand_in = ending_with(said_by(Speaker::Assistant, kTrialAnswer));
  std::string_view opening = before(stand_in, kTrialAnswer);

  // Some templates put a space or a header between the generation prompt and the content.
  const std::string short_prompt =
      trial(variables, {said_by(Speaker::User, kTrialQuestion)}, true).value_or("");
  const std::string short_whole = trial(variables, trial_exchange()).value_or("");
  std::string_view lead;
  if (short_whole.starts_with(short_prompt)) {
    lead = before(std::string_view(short_whole).substr(short_prompt.size()), kTrialAnswer);
  } else if (text.empty()) {
    caveats.emplace_back(
        "the chat template's generation prompt is not how it begins a finished turn; answers are "
        "trained after the generation prompt");
  }
  if (contains(stand_in, kTrialAnswer) && opening.ends_with(lead)) {
    opening.remove_suffix(lead.size());
    const bool reopens = tail.ends_with(kEndThought) &&
                         whole.find(kBeginThought, opening.size()) != std::string::npos;
    if (whole.starts_with(opening) && !reopens) return text + whole.substr(opening.size());
  }
  fail_input(
      "cannot tell where the answer begins, since {} does not write it after its own generation "
      "prompt; pass another with @chat-template",
      name_);
}

std::string ChatDialect::end_turn(std::vector<TokenId>& answer, const ChatMessage& turn,
                                  Caveats& caveats) const {
  if (user_opener_) {
    const TokenId opener =
        turn.calls.empty() ? *user_opener_ : tool_opener_.value_or(*user_opener_);
    if (answer.empty() || answer.back() != opener) answer.push_back(opener);
    return {};
  }
  if (!omits_end_of_turn_) {
    auto last = std::find(answer.rbegin(), answer.rend(), end_of_turn_);
    const auto rest = [&] {
      std::string text;
      for (auto id = last.base(); id != answer.end(); ++id) text += tokenizer_.token_bytes(*id);
      return text;
    };
    // A tool call may end with a token of its own, and follow text that ends as a turn does.
    if (last == answer.rend() ||
        (!turn.calls.empty() && contains(rest(), turn.calls.back().name))) {
      last = std::find_if(answer.rbegin(), answer.rend(),
                          [&](TokenId id) { return tokenizer_.is_special(id); });
    }
    if (last != answer.rend()) {
      std::string cut_off = rest();
      answer.erase(last.base(), answer.end());
      return cut_off;
    }
  }
  if (!end_of_turn_) {
    fail_input("{} ends a turn with no special token, and the tokenizer has no eos_token", name_);
  }
  if (answer.empty() || answer.back() != end_of_turn_) answer.push_back(*end_of_turn_);
  caveats.emplace_back(
      "the chat template ends a turn with no special token, so the model's end token was added");
  return {};
}

}  // namespace graft
