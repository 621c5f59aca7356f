#include "text/chat_dialect.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/chat_messages.h"

namespace graft {
namespace {

// Stand-ins for content. They are found again in a rendering, and no filter changes them.
constexpr std::string_view kQuestion = "71902846135";
constexpr std::string_view kAnswer = "82013957246";
constexpr std::string_view kOther = "93124068357";

constexpr std::array<const char*, 3> kReasoningFields = {"reasoning_content", "reasoning",
                                                         "thinking"};

Json message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

Json exchange() { return Json::array({message("user", kQuestion), message("assistant", kAnswer)}); }

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::string_view before(std::string_view text, std::string_view part) {
  return text.substr(0, text.rfind(part));
}

std::string_view after(std::string_view text, std::string_view part) {
  return contains(text, part) ? text.substr(text.rfind(part) + part.size()) : "";
}

std::string_view reasoning_of(const Json& turn) {
  for (const char* name : kReasoningFields) {
    const auto field = turn.find(name);
    if (field != turn.end() && field->is_string()) {
      const std::string_view reasoning = trim_space(field->get_ref<const std::string&>());
      if (!reasoning.empty()) return reasoning;
    }
  }
  return split_reasoning(turn["content"].get_ref<const std::string&>()).reasoning;
}

// A template with channels reads reasoning only from one field.
void move_reasoning_to(const char* field, Json& turn) {
  const std::string reasoning(reasoning_of(turn));
  const Reasoned parts = split_reasoning(turn["content"].get_ref<const std::string&>());
  const bool has_tags = contains(turn["content"].get_ref<const std::string&>(), kEndReasoning);
  if (has_tags || !parts.reasoning.empty()) turn["content"] = std::string(parts.answer);
  if (!reasoning.empty() && !turn.contains(field)) turn[field] = reasoning;
}

std::optional<TokenId> first_end_token(std::span<const TokenId> tokens, const TextAssets& assets) {
  const auto found = std::ranges::find_first_of(tokens, assets.end_tokens);
  return found == tokens.end() ? std::nullopt : std::optional(*found);
}

// Spaced as Python's json.dumps spaces it, which is what models were trained on.
std::string arguments_as_text(const Json& arguments) {
  return ChatTemplate("{{ arguments | tojson }}", "tool call").render({{"arguments", arguments}});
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
      end_of_turn_(assets.eos),
      knows_developer_role_(contains(source, "developer")),
      has_thought_channel_(contains(source, kEndThought)) {
  habits_.channels = channels_.has_value();
  habits_.reasons = habits_.channels || contains(source, kBeginReasoning) ||
                    contains(source, kEndReasoning) || has_thought_channel_;
  learn_end_of_turn(variables, assets);
  learn_omissions(variables, assets);
}

std::string ChatDialect::render(Json& variables, bool generation_prompt) const {
  variables["add_generation_prompt"] = generation_prompt;
  return template_.render(variables);
}

// Gives nothing if the template refuses. It will say why when a real conversation is like this one.
std::optional<std::string> ChatDialect::trial(Json variables, const Json& messages,
                                              bool prompt) const {
  variables["messages"] = messages;
  try {
    return render(variables, prompt);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

void ChatDialect::learn_end_of_turn(const Json& variables, const TextAssets& assets) {
  Json messages = exchange();
  if (!trial(variables, messages))
    messages.insert(messages.begin(), message("system", "Be brief."));
  const std::optional<std::string> ended = trial(variables, messages);
  if (!ended) return;
  if (!contains(*ended, kQuestion) || !contains(*ended, kAnswer)) {
    fail_input("{} does not print the messages; --chat-template takes a Jinja chat template",
               name_);
  }
  messages.push_back(message("user", kOther));
  const std::string continued = trial(variables, messages).value_or("");
  std::vector<TokenId> closing = tokenizer_.encode(after(*ended, kAnswer));
  const std::vector<TokenId> between = tokenizer_.encode(before(after(continued, kAnswer), kOther));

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

void ChatDialect::learn_omissions(const Json& variables, const TextAssets& assets) {
  const auto omits = [&](const Json& messages, std::string_view part) {
    const std::optional<std::string> text = trial(variables, messages, true);
    return text && !contains(*text, part);
  };
  const Json question = message("user", kQuestion);
  omits_system_ = omits(Json::array({message("system", kOther), question}), kOther);

  Json with_tools = variables;
  with_tools["tools"] = parse_json(R"([{"type": "function", "function": {"name": "trial_tool",
      "description": "", "parameters": {"type": "object", "properties": {}}}}])",
                                   "trial");
  const auto offer = trial(with_tools, Json::array({question}), true);
  omits_tools_ = offer && !contains(*offer, "trial_tool");

  Json messages = Json::array({question, parse_json(R"({"role": "assistant", "content": "",
      "tool_calls": [{"id": "call12345", "type": "function",
                      "function": {"name": "trial_call", "arguments": {"key": "value"}}}]})",
                                                    "trial")});
  std::optional<std::string> call = trial(with_tools, messages);
  if (!call || contains(*call, "{'key': 'value'}")) {
    Json& arguments = messages[1]["tool_calls"][0]["function"]["arguments"];
    arguments = arguments_as_text(arguments);
    call = trial(with_tools, messages);
    wants_arguments_as_text_ = call.has_value();
  }
  omits_tool_calls_ = call && !contains(*call, "trial_call");
  if (!omits_tools_) learn_call_habits(with_tools, messages, offer.value_or(""));
  messages.push_back({{"role", "tool"}, {"tool_call_id", "call12345"}, {"content", kOther}});
  const auto result = trial(with_tools, messages, true);
  omits_tool_results_ = result && !contains(*result, kOther);
  if (user_opener_ && result && !omits_tool_results_) {
    const std::string_view between = after(before(*result, kOther), "trial_call");
    tool_opener_ = first_end_token(tokenizer_.encode(between), assets);
  }
}

// `messages` end with the trial call, and `offer` is the prompt that asks for it.
void ChatDialect::learn_call_habits(const Json& variables, Json messages, std::string_view offer) {
  // SmolLM3's template tells the model how to call, but prints no calls itself.
  if (omits_tool_calls_) {
    const bool asks = contains(offer, "<tool_call>\n{\"name\": <function-name>, \"arguments\": ");
    if (asks) habits_.calls = CallSyntax::TaggedJson;
    return;
  }
  const auto written = [&] {
    return std::string(after(trial(variables, messages).value_or(""), kQuestion));
  };
  habits_.calls = syntax_of_trial_call(written(), habits_.channels);
  Json& turn = messages.back();
  if (habits_.calls == CallSyntax::BareJson) {
    turn["content"] = kAnswer;
    habits_.text_before_calls = contains(written(), kAnswer);
  }
  Json second = turn["tool_calls"][0];
  second["function"]["name"] = "second_call";
  turn["tool_calls"].push_back(std::move(second));
  habits_.several_calls = contains(written(), "second_call");
}

void ChatDialect::adapt(Json& messages, bool has_tools, Caveats& caveats) const {
  if (has_tools && omits_tools_) {
    caveats.emplace_back("the chat template does not print `tools`, so the model never sees them");
  }
  for (Json& turn : messages) {
    if (turn["role"] == "developer" && !knows_developer_role_) turn["role"] = "system";
    if (turn["role"] == "system" && omits_system_) {
      caveats.emplace_back("the chat template does not print system messages");
    }
    if ((channels_ || has_thought_channel_) && turn["role"] == "assistant") {
      move_reasoning_to(channels_ ? "thinking" : "reasoning_content", turn);
    }
    const bool calls = turn.contains("tool_calls");
    if ((calls && omits_tool_calls_) || (turn["role"] == "tool" && omits_tool_results_)) {
      fail_input("{} does not print tool {}; pass one that does with --chat-template", name_,
                 calls ? "calls" : "results");
    }
    if (!calls || !wants_arguments_as_text_) continue;
    for (Json& call : turn["tool_calls"]) {
      Json& arguments = (call.contains("function") ? call["function"] : call)["arguments"];
      arguments = arguments_as_text(arguments);
    }
  }
}

std::string ChatDialect::answer(Json& variables, std::string_view prompt, Caveats& caveats) const {
  const std::string whole = render(variables, false);
  std::string text = whole.starts_with(prompt) ? whole.substr(prompt.size())
                                               : detached_answer(variables, prompt, caveats);
  const Json& turn = variables["messages"].back();
  const std::string_view reasoning = reasoning_of(turn);
  if (!contains(text, trim_space(reasoning.substr(0, reasoning.find_first_of("\n<"))))) {
    caveats.emplace_back("the chat template does not print reasoning, so it is not trained");
  }
  if (trim_space(turn["content"].get_ref<const std::string&>()).empty() &&
      !turn.contains("tool_calls")) {
    caveats.push_back(kEmptyAnswerCaveat);
  }
  return text;
}

// The finished turn does not begin with its own generation prompt: that prompt opens the reasoning,
// or the system message has moved. The prompt stays as it is served, and the answer is taken from
// where the template prints an assistant's content.
std::string ChatDialect::detached_answer(const Json& variables, std::string_view prompt,
                                         Caveats& caveats) const {
  Json messages = variables["messages"];
  const Json turn = messages.back();
  const std::string_view reasoning = reasoning_of(turn);
  std::string text;
  const std::string_view tail = trim_space(prompt);
  const bool opens_thought = tail.ends_with(fmt::format("{}thought", kBeginThought));
  if (opens_thought || tail.ends_with(kBeginReasoning)) {
    text = opens_thought
               ? fmt::format("{}{}{}", reasoning, reasoning.empty() ? "" : "\n", kEndThought)
               : fmt::format("{}\n{}\n\n", reasoning, kEndReasoning);
    messages.back()["content"] =
        split_reasoning(turn["content"].get_ref<const std::string&>()).answer;
    for (const char* name : kReasoningFields) messages.back().erase(name);
    if (reasoning.empty()) {
      caveats.emplace_back(
          "the generation prompt opens reasoning that the answer does not have, so the model is "
          "trained to close it at once");
    }
  }
  const std::string whole = trial(variables, messages).value_or("");
  messages.back() = message("assistant", kAnswer);
  const std::string stand_in = trial(variables, messages).value_or("");
  std::string_view opening = before(stand_in, kAnswer);

  // Some templates put a space or a header between the generation prompt and the content.
  const std::string short_prompt =
      trial(variables, Json::array({message("user", kQuestion)}), true).value_or("");
  const std::string short_whole = trial(variables, exchange()).value_or("");
  std::string_view lead;
  if (short_whole.starts_with(short_prompt)) {
    lead = before(std::string_view(short_whole).substr(short_prompt.size()), kAnswer);
  } else if (text.empty()) {
    caveats.emplace_back(
        "the chat template's generation prompt is not how it begins a finished turn; answers are "
        "trained after the generation prompt");
  }
  if (contains(stand_in, kAnswer) && opening.ends_with(lead)) {
    opening.remove_suffix(lead.size());
    const bool reopens = tail.ends_with(kEndThought) &&
                         whole.find(kBeginThought, opening.size()) != std::string::npos;
    if (whole.starts_with(opening) && !reopens) return text + whole.substr(opening.size());
  }
  if (!reasoning.empty()) {
    fail_input(
        "the answer has reasoning, but the generation prompt leaves no room for it; remove the "
        "reasoning, or turn it on in --chat-template-kwargs");
  }
  fail_input(
      "cannot tell where the answer begins, since {} does not write it after its own generation "
      "prompt; pass another with --chat-template",
      name_);
}

void ChatDialect::end_turn(std::vector<TokenId>& answer, bool calls_tools, Caveats& caveats) const {
  if (user_opener_) {
    const TokenId opener = calls_tools ? tool_opener_.value_or(*user_opener_) : *user_opener_;
    if (answer.empty() || answer.back() != opener) answer.push_back(opener);
    return;
  }
  if (!omits_end_of_turn_) {
    auto last = std::find(answer.rbegin(), answer.rend(), end_of_turn_);
    // A tool call may end with a token of its own.
    if (last == answer.rend()) {
      last = std::find_if(answer.rbegin(), answer.rend(),
                          [&](TokenId id) { return tokenizer_.is_special(id); });
    }
    if (last != answer.rend()) {
      answer.erase(last.base(), answer.end());
      return;
    }
  }
  if (!end_of_turn_) {
    fail_input("{} ends a turn with no special token, and the tokenizer has no eos_token", name_);
  }
  if (answer.empty() || answer.back() != end_of_turn_) answer.push_back(*end_of_turn_);
  caveats.emplace_back(
      "the chat template ends a turn with no special token, so the model's end token was added");
}

}  // namespace graft
