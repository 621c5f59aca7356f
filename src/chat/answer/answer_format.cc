#include "chat/answer/answer_format.h"

#include <algorithm>
#include <utility>

#include "chat/answer/answer_grammar.h"
#include "chat/answer/answer_parser.h"
#include "chat/chat_messages.h"
#include "platform/error.h"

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
