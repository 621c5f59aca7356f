#include "api/exact_match.h"

#include <algorithm>
#include <deque>
#include <map>

#include "api/runtime.h"
#include "chat/chat_messages.h"
#include "eval/answer_judge.h"

namespace graft {
namespace {

// The most that an answer may reason for, when it is judged.
constexpr Index kReasoningTokens = 4096;

// Whether the model may end reasoning that its prompt began, so that any text may be reasoning.
bool may_reason(const ChatFormat& chat) {
  const Tokenizer& tokenizer = chat.assets().tokenizer;
  return chat.channels() || tokenizer.find(kEndReasoning) || tokenizer.find(kEndThought) ||
         std::ranges::any_of(chat.templates(), [](const auto& named) {
           return named.second.find("think>") != std::string::npos;
         });
}

bool closes_reasoning(std::span<const TokenId> prompt, const Tokenizer& tokenizer) {
  constexpr std::size_t kTailTokens = 32;
  const std::string tail =
      tokenizer.decode(prompt.last(std::min(prompt.size(), kTailTokens)), false);
  return trim_space(tail).ends_with(kEndReasoning) || trim_space(tail).ends_with(kEndThought);
}

struct AskedTurn {
  std::int64_t row = 0;
  TrainedTurn turn;
  bool raw = false;
};

struct AnswerUnderWay {
  AnswerStream stream;
  bool may_be_reasoning = false;
  std::string text;
};

}  // namespace

double exact_match(const Dataset& data, const ChatFormatSource& chat_source, Generator& generator,
                   Reporter& reporter) {
  // A row's prompts begin its sequences, and follow each other, so the prefix cache reads them
  // once.
  std::deque<std::vector<TokenId>> sequences;
  std::vector<Generator::PromptTokens> prompts;
  std::vector<AskedTurn> asked;
  std::size_t longest = 0;
  for (std::int64_t row = 0; row < data.rows(); ++row) {
    const std::size_t first = sequences.size();
    for (LabelledSequence& sequence : data.read(row))
      sequences.push_back(std::move(sequence.tokens));
    RowTurns turns = data.turns(row);
    for (TrainedTurn& turn : turns.turns) {
      prompts.emplace_back(sequences[first + turn.sequence].data(), turn.prompt_length);
      longest = std::max(longest, turn.answer.size());
      asked.push_back({row, std::move(turn), turns.raw});
    }
  }

  const ChatFormat& chat = chat_source();
  const bool reasons = may_reason(chat);
  std::vector<bool> is_wrong(data.rows());
  std::map<std::size_t, AnswerUnderWay> answers;
  const auto goes_on = [&](std::size_t index, TokenId token, bool last) {
    const auto& [row, turn, raw] = asked[index];
    // Neither an answer that has gone wrong nor the others of its row need to be finished.
    if (is_wrong[row]) return false;
    auto found = answers.find(index);
    if (found == answers.end()) {
      const bool is_open = reasons && !closes_reasoning(prompts[index], chat.assets().tokenizer);
      found =
          answers.emplace(index, AnswerUnderWay{answer_stream(chat, prompts[index], raw), is_open})
              .first;
    }
    auto& [stream, may_be_reasoning, text] = found->second;
    const std::span<const TokenId> ends =
        raw ? std::span(chat.assets().end_tokens) : chat.stop_tokens();
    if (std::ranges::count(ends, token) > 0) {
      is_wrong[row] = !is_right_answer(turn, text += stream.finish());
      return false;
    }
    is_wrong[row] = last || !may_become_right(turn, text += stream.push(token), may_be_reasoning);
    return !is_wrong[row];
  };
  double done = 0;
  // A token is at least a byte.
  const Index spare = reasons ? kReasoningTokens : SamplingOptions().max_tokens;
  generator.generate(prompts, {.max_tokens = static_cast<Index>(longest) + spare},
                     [&](std::size_t index, TokenId token, bool last) {
                       if (goes_on(index, token, last)) return true;
                       answers.erase(index);
                       reporter.progress("Answering", ++done, static_cast<double>(prompts.size()),
                                         "");
                       return false;
                     });
  return static_cast<double>(std::ranges::count(is_wrong, false)) /
         static_cast<double>(data.rows());
}

}  // namespace graft
