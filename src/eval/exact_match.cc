#include "eval/exact_match.h"

#include <algorithm>
#include <deque>
#include <map>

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
};

struct AnswerUnderWay {
  bool may_be_reasoning = false;
  std::string text;
};

}  // namespace

double exact_match(const Dataset& data, const ChatFormatSource& chat_source, Generator& generator,
                   const ActiveAdapter& adapter, Reporter& reporter) {
  // A row's prompts begin its sequences, and follow each other, so the prefix cache prefills them
  // once.
  std::deque<std::vector<TokenId>> sequences;
  std::vector<GenerationRequest> requests;
  // For conversations, and for raw prompts.
  std::array<GenerationSettings, 2> settings;
  std::vector<AskedTurn> asked;
  std::size_t longest = 0;
  for (std::int64_t row = 0; row < data.rows(); ++row) {
    const std::size_t first = sequences.size();
    for (LabelledSequence& sequence : data.read(row))
      sequences.push_back(std::move(sequence.tokens));
    RowTurns turns = data.turns(row);
    for (TrainedTurn& turn : turns.turns) {
      requests.push_back({std::span(sequences[first + turn.sequence]).first(turn.prompt_length),
                          &settings[turns.raw ? 1 : 0]});
      longest = std::max(longest, turn.answer.size());
      asked.push_back({row, std::move(turn)});
    }
  }

  const ChatFormat& chat = chat_source();
  const bool reasons = may_reason(chat);
  for (const bool raw : {false, true}) {
    // A token is at least a byte.
    const Index spare = reasons ? kReasoningTokens : SamplingOptions().max_tokens;
    settings[raw ? 1 : 0] = {.sampling = {.max_tokens = static_cast<Index>(longest) + spare},
                             .end_tokens = end_tokens_of(chat, raw),
                             .raw = raw,
                             .chat = &chat};
  }

  std::vector<bool> is_wrong(data.rows());
  std::map<Index, AnswerUnderWay> answers;
  const auto goes_on = [&](const AnswerEvent& event) {
    const auto& [row, turn] = asked[event.answer];
    // Neither an answer that has gone wrong nor the others of its row need to be finished.
    if (is_wrong[row]) return false;
    const auto [found, is_new] = answers.try_emplace(event.answer);
    auto& [may_be_reasoning, text] = found->second;
    if (is_new) {
      may_be_reasoning =
          reasons && !closes_reasoning(requests[event.answer].prompt, chat.assets().tokenizer);
    }
    text += event.text;
    is_wrong[row] =
        event.finish == Finish::Stop
            ? !is_right_answer(turn, text)
            : event.finish == Finish::Length || !may_become_right(turn, text, may_be_reasoning);
    return !is_wrong[row] && event.finish == Finish::None;
  };

  double done = 0;
  generator.generate(requests, adapter, [&](const AnswerEvent& event) {
    if (goes_on(event)) return true;
    answers.erase(event.answer);
    reporter.progress("Answering", ++done, static_cast<double>(requests.size()), "");
    return false;
  });
  return static_cast<double>(std::ranges::count(is_wrong, false)) /
         static_cast<double>(data.rows());
}

}  // namespace graft
