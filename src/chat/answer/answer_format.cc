#include "chat/answer/answer_format.h"

#include <algorithm>
#include <utility>

#include "chat/answer/answer_parser.h"
#include "chat/answer/answer_plan.h"
#include "chat/answer/parameter_values.h"
#include "chat/chat_messages.h"
#include "platform/error.h"
#include "tokenizer/tokenizer.h"

namespace graft {
namespace {

// Enough for a tag and the line ends after it, at a token for each byte.
constexpr std::size_t kPromptTailTokens = 32;

Reasoning reasoning_after(std::span<const TokenId> prompt, const Tokenizer& tokenizer) {
  const std::string tail =
      tokenizer.decode(prompt.last(std::min(prompt.size(), kPromptTailTokens)), false);
  if (trim_space(tail).ends_with(kBeginReasoning)) return Reasoning::Opened;
  if (trim_space(tail).ends_with(kEndThought)) return Reasoning::Closed;
  return trim_space(tail).ends_with(kEndReasoning) ? Reasoning::Closed : Reasoning::Optional;
}

Grammar maybe(const Grammar& part) { return Grammar::repeat(part, 0, 1); }

Grammar between(std::string_view before, const Grammar& part, std::string_view after) {
  return Grammar::sequence({Grammar::literal(before), part, Grammar::literal(after)});
}

// Bounded, or a model that dislikes what must follow would write line ends for ever.
Grammar line_ends() { return Grammar::repeat(Grammar::literal("\n"), 0, 2); }

// The parameter that asks for a grammar, or empty.
std::string_view cause_of_grammar(const AnswerRequest& request) {
  if (request.must_call) return "tool_choice";
  if (request.format != ResponseFormat::Text) return "response_format";
  const auto is_held = [](const auto& named) { return named.second.held; };
  return std::ranges::any_of(request.functions, is_held) ? "strict" : "";
}

// A grammar allows no special token, and a model does not know such a tag spelled in pieces.
void check_tags(const AnswerPlan& plan, const Tokenizer& tokenizer, std::string_view cause) {
  if (plan.habits.channels) {
    fail_input("`{}` cannot be enforced on a model that answers in channels", cause);
  }
  std::vector<std::string_view> tags;
  if (plan.reasoning == Reasoning::Optional) tags.push_back(kBeginReasoning);
  if (plan.reasoning == Reasoning::Optional || plan.reasoning == Reasoning::Opened) {
    tags.push_back(kEndReasoning);
  }
  if (!plan.request.functions.empty() && plan.habits.calls != CallSyntax::BareJson) {
    tags.push_back(kBeginCall);
    tags.push_back(kEndCall);
  }
  for (const std::string_view tag : tags) {
    const std::optional<TokenId> token = tokenizer.find(tag);
    if (token && tokenizer.is_special(*token)) {
      fail_input("`{}` cannot be enforced, since the tokenizer marks {} as special", cause, tag);
    }
  }
}

Grammar reasoning_grammar(Reasoning reasoning) {
  if (reasoning == Reasoning::Never) return Grammar::literal("");
  if (reasoning == Reasoning::Closed) return line_ends();
  Grammar rest = Grammar::sequence({Grammar::text_through(kEndReasoning), line_ends()});
  if (reasoning == Reasoning::Opened) return rest;
  return Grammar::sequence(
      {line_ends(), maybe(Grammar::sequence({Grammar::literal(kBeginReasoning), rest}))});
}

std::string json_call_start(CallSyntax syntax, const std::string& name) {
  const char* key = syntax == CallSyntax::BareJson ? "parameters" : "arguments";
  return fmt::format(R"({{"name": "{}", "{}": )", name, key);
}

Grammar call_grammar(CallSyntax syntax, const std::string& name, const OfferedFunction& function,
                     ParameterGrammars& parameters) {
  if (syntax == CallSyntax::TaggedParameters) {
    return between(fmt::format("{}{}>\n", kBeginFunction, name), parameters.of(function),
                   kEndFunction);
  }
  return between(json_call_start(syntax, name),
                 function.held ? Grammar::json_schema(function.parameters) : Grammar::json_object(),
                 "}");
}

Grammar calls_grammar(const AnswerPlan& plan) {
  ParameterGrammars parameters;
  std::vector<Grammar> options;
  for (const auto& [name, function] : plan.request.functions) {
    try {
      options.push_back(call_grammar(plan.habits.calls, name, function, parameters));
    } catch (const InputError& error) {
      fail_input("`tools`: the `parameters` of {}: {}", name, error.what());
    }
  }
  Grammar call = Grammar::choice(std::move(options));
  if (plan.habits.calls != CallSyntax::BareJson) {
    call = between(fmt::format("{}\n", kBeginCall), call, fmt::format("\n{}", kEndCall));
    call = Grammar::sequence({call, maybe(Grammar::literal("\n"))});
  }
  return plan.several_calls() ? Grammar::repeat(call, 1, std::nullopt) : call;
}

// The model writes freely until it begins a call.
Grammar text_and_calls_grammar(const AnswerPlan& plan) {
  std::vector<std::string> starts = {std::string(kBeginCall)};
  if (plan.habits.calls == CallSyntax::BareJson) {
    starts.clear();
    for (const auto& [name, function] : plan.request.functions) {
      starts.push_back(json_call_start(plan.habits.calls, name));
    }
  }
  const Grammar text = Grammar::text_without(starts);
  const Grammar rest = Grammar::sequence({calls_grammar(plan), text});
  return Grammar::sequence(
      {text, plan.several_calls() ? Grammar::repeat(rest, 0, std::nullopt) : maybe(rest)});
}

Grammar json_grammar(const AnswerRequest& request) {
  if (request.schema.is_null()) return Grammar::json_object();
  try {
    return Grammar::json_schema(request.schema);
  } catch (const InputError& error) {
    const bool is_nested = request.format == ResponseFormat::JsonSchema;
    fail_input("`response_format.{}schema`: {}", is_nested ? "json_schema." : "", error.what());
  }
}

Grammar content_grammar(const AnswerPlan& plan) {
  const AnswerRequest& request = plan.request;
  if (request.format == ResponseFormat::Text) {
    return request.must_call ? calls_grammar(plan) : text_and_calls_grammar(plan);
  }
  Grammar json = json_grammar(request);
  if (request.functions.empty()) return json;
  return request.must_call ? calls_grammar(plan) : Grammar::choice({calls_grammar(plan), json});
}

/// The answers that `plan` allows, or nothing if it allows any. Throws InputError, naming the
/// parameter, for what cannot be enforced.
std::optional<Grammar> answer_grammar(const AnswerPlan& plan, const Tokenizer& tokenizer) {
  const std::string_view cause = cause_of_grammar(plan.request);
  if (cause.empty()) return std::nullopt;
  check_tags(plan, tokenizer, cause);
  return Grammar::sequence({reasoning_grammar(plan.reasoning), content_grammar(plan)});
}

}  // namespace

struct AnswerFormat::Parts {
  AnswerPlan plan;
  std::optional<Grammar> grammar;
};

AnswerFormat::AnswerFormat(const Json& request, const ChatFormat& chat,
                           std::span<const TokenId> prompt) {
  const Tokenizer& tokenizer = chat.assets().tokenizer;
  AnswerPlan plan{.request = AnswerRequest::read(request)};
  plan.habits = chat.habits(plan.request.has_tools);
  if (plan.habits.reasons) plan.reasoning = reasoning_after(prompt, tokenizer);
  if (!plan.request.functions.empty() && plan.habits.calls == CallSyntax::Unknown) {
    fail_input(
        "`tools` cannot be used: the chat template has no tool calls, or writes them in a form "
        "that Graft cannot read; set `tool_choice` to \"none\", or pass another template with "
        "@chat-template");
  }
  std::optional<Grammar> grammar = answer_grammar(plan, tokenizer);
  parts_ = std::make_shared<const Parts>(Parts{std::move(plan), std::move(grammar)});
}

const std::optional<Grammar>& AnswerFormat::grammar() const { return parts_->grammar; }

std::unique_ptr<AnswerParser> AnswerFormat::make_parser() const {
  return make_answer_parser({parts_, &parts_->plan});
}

}  // namespace graft
