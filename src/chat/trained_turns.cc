#include "chat/trained_turns.h"

#include <algorithm>
#include <utility>

#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kWindowMessages = 10;

/// Joins turns into sequences. Rendering all earlier messages for each turn would take quadratic
/// time. So once a template has kept a turn as it was, it is shown only the conversation's opening
/// and its latest messages, and one whole rendering at the end confirms the result.
class TurnJoiner {
 public:
  TurnJoiner(TurnWalk& walk, std::int64_t max_length, bool may_shorten, EncodedConversation& result)
      : walk_(walk), max_length_(max_length), may_shorten_(may_shorten), result_(result) {}

  /// False if the window misled.
  bool run() try {
    for (std::size_t index = 1; index < walk_.messages().size(); ++index) {
      if (walk_.messages()[index].trained && !add_turn(index)) return false;
    }
    if (!shortened_ || result_.turns.empty()) return true;
    const std::span<const TokenId> tokens = result_.sequences.back().tokens;
    return std::ranges::equal(walk_.whole_prompt(last_turn_),
                              tokens.first(result_.turns.back().prompt_length));
  } catch (const InputError&) {
    if (!shortened_) throw;
    return false;
  }

 private:
  bool add_turn(std::size_t index) {
    std::vector<TokenId> prompt = walk_.prompt(index);
    const LabelledSequence answer = walk_.answer(prompt);
    if (answer.tokens.empty()) return true;
    const bool continues = !window_tokens_.empty() && begins_with(prompt, window_tokens_);
    if (shortened_ && !continues) return false;
    const std::int64_t length = hidden_ + std::ssize(prompt) + std::ssize(answer.tokens);
    if (length > max_length_) {
      result_.lost_targets +=
          std::ssize(answer.labels) - std::ranges::count(answer.labels, kNoLabel);
    } else {
      append(prompt, answer);
      last_turn_ = index;
      TrainedTurn& turn = result_.turns.emplace_back(walk_.comparable(index, answer.tokens));
      turn.sequence = result_.sequences.size() - 1;
      turn.prompt_length = hidden_ + std::ssize(prompt);
    }
    if (!may_shorten_) return true;
    if (continues && walk_.window_size() > kWindowMessages) {
      shortened_ = true;
      window_tokens_ = walk_.shorten_window();
      hidden_ = length - std::ssize(window_tokens_);
    } else {
      window_tokens_ = std::move(prompt);
      window_tokens_.insert(window_tokens_.end(), answer.tokens.begin(), answer.tokens.end());
    }
    return true;
  }

  void append(const std::vector<TokenId>& prompt, const LabelledSequence& answer) {
    std::vector<LabelledSequence>& sequences = result_.sequences;
    if (!shortened_ && (sequences.empty() || !begins_with(prompt, sequences.back().tokens))) {
      sequences.emplace_back();
    }
    auto& [tokens, labels] = sequences.back();
    tokens.insert(tokens.end(), prompt.begin() + (std::ssize(tokens) - hidden_), prompt.end());
    labels.resize(tokens.size(), kNoLabel);
    tokens.insert(tokens.end(), answer.tokens.begin(), answer.tokens.end());
    labels.insert(labels.end(), answer.labels.begin(), answer.labels.end());
  }

  TurnWalk& walk_;
  std::int64_t max_length_;
  bool may_shorten_;
  EncodedConversation& result_;
  bool shortened_ = false;
  /// The window's tokens through the last trained turn, and how many more the conversation has.
  std::vector<TokenId> window_tokens_;
  std::int64_t hidden_ = 0;
  /// The last turn that fitted.
  std::size_t last_turn_ = 0;
};

}  // namespace

void encode_trained_turns(TurnWalk& walk, std::int64_t max_length, EncodedConversation& result) {
  const std::vector<ChatMessage>& messages = walk.messages();
  const auto is_answer = [](const ChatMessage& turn) { return turn.speaker == Speaker::Assistant; };
  if (std::none_of(messages.begin() + 1, messages.end(), is_answer)) {
    fail_input("the conversation has no assistant turn to train on");
  }
  if (messages.front().trained) {
    result.caveats.emplace_back("the assistant speaks first, and that turn is not trained");
  }
  if (!messages.back().trained) {
    result.caveats.emplace_back("the messages after the last trained turn are left out");
  }
  const bool is_long = messages.size() > 2 * kWindowMessages;
  if (TurnJoiner(walk, max_length, is_long, result).run()) return;
  walk.restart();
  result.sequences.clear();
  result.turns.clear();
  result.lost_targets = 0;
  TurnJoiner(walk, max_length, false, result).run();
}

}  // namespace graft
