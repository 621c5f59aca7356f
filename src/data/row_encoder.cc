#include "data/row_encoder.h"

#include <algorithm>
#include <string>
#include <utility>

#include "chat/chat_messages.h"
#include "data/records.h"
#include "data/row_reader.h"
#include "platform/error.h"

namespace graft {
namespace {

using Form = PlainRow::Form;

void check_vocabulary(const std::vector<TokenId>& ids, bool are_labels, std::int64_t vocabulary) {
  for (const TokenId id : ids) {
    if ((id >= 0 && id < vocabulary) || (are_labels && id == kNoLabel)) continue;
    fail_input(
        "{} {} is outside the model's vocabulary of {} tokens; use the tokenizer that belongs to "
        "this model",
        are_labels ? "label" : "token id", id, vocabulary);
  }
}

/// `text` through the first of the end tokens with which it ends, if any.
std::string_view through_end(std::string_view text, const ChatFormat& chat) {
  const std::size_t body = chat.without_end(text).size();
  for (const TokenId stop : chat.stop_tokens()) {
    const std::string_view spelling = chat.assets().tokenizer.token(stop);
    if (!spelling.empty() && text.substr(body).starts_with(spelling)) {
      return text.substr(0, body + spelling.size());
    }
  }
  return text;
}

void end_with_eos(std::vector<TokenId>& tokens, const ChatFormat& chat) {
  if (!tokens.empty() && std::ranges::count(chat.stop_tokens(), tokens.back()) > 0) return;
  const std::optional<TokenId> eos = chat.assets().eos;
  if (!eos)
    fail_input("the tokenizer has no eos_token to end it; set one in tokenizer_config.json");
  tokens.push_back(*eos);
}

// Nothing comes before a first token, so nothing predicts it.
void keep_if_trained(EncodedRow& result, LabelledSequence sequence) {
  if (!sequence.labels.empty()) sequence.labels.front() = kNoLabel;
  if (count_targets(sequence) > 0) result.sequences.push_back(std::move(sequence));
}

EncodedRow encode_tokens(std::vector<LabelledSequence> sequences, const DataSettings& settings) {
  EncodedRow result;
  for (LabelledSequence& sequence : sequences) {
    check_vocabulary(sequence.tokens, false, settings.vocabulary);
    check_vocabulary(sequence.labels, true, settings.vocabulary);
    if (std::ssize(sequence.tokens) > settings.max_length) {
      result.lost_targets += count_targets(sequence);
      sequence.tokens.resize(settings.max_length);
      sequence.labels.resize(settings.max_length);
      result.lost_targets -= count_targets(sequence);
    }
    keep_if_trained(result, std::move(sequence));
  }
  return result;
}

LabelledSequence join_segments(const std::vector<TextSegment>& segments, const ChatFormat& chat) {
  LabelledSequence sequence;
  for (const TextSegment& segment : segments) {
    for (const TokenId token : chat.assets().tokenizer.encode(segment.text)) {
      sequence.tokens.push_back(token);
      sequence.labels.push_back(segment.trained ? token : kNoLabel);
    }
  }
  return sequence;
}

EncodedRow encode_text(const std::string& text, std::int64_t max_length, const ChatFormat& chat) {
  EncodedRow result;
  if (trim_space(text).empty()) return result;
  std::vector<TokenId> tokens = chat.encode_raw_prompt(through_end(text, chat));
  end_with_eos(tokens, chat);
  result.split = std::ssize(tokens) > max_length;
  for (auto begin = tokens.begin(); begin != tokens.end();) {
    std::int64_t length = std::min<std::int64_t>(max_length, tokens.end() - begin);
    // Left alone in the last piece, the end token would not be trained.
    if (tokens.end() - begin == length + 1) --length;
    const std::vector<TokenId> piece(begin, begin + length);
    keep_if_trained(result, {piece, piece});
    begin += length;
  }
  return result;
}

EncodedRow encode_raw_pair(const PlainRow& row, std::int64_t max_length, const ChatFormat& chat) {
  const std::string& completion = row.segments.back().text;
  LabelledSequence sequence{.tokens = chat.encode_raw_prompt(row.segments.front().text)};
  EncodedRow result{.turns = {{.prompt_length = std::ssize(sequence.tokens),
                               .answer = std::string(final_answer(chat.without_end(completion)))}}};
  result.habits = PromptHabits::of_raw(row.segments.front().text, chat);
  std::vector<TokenId> answer = chat.assets().tokenizer.encode(through_end(completion, chat));
  if (answer.empty()) result.caveats.push_back(kEmptyAnswerCaveat);
  end_with_eos(answer, chat);
  sequence.labels.resize(sequence.tokens.size(), kNoLabel);
  sequence.tokens.insert(sequence.tokens.end(), answer.begin(), answer.end());
  sequence.labels.insert(sequence.labels.end(), answer.begin(), answer.end());
  if (std::ssize(sequence.tokens) > max_length) {
    result.lost_targets = std::ssize(answer);
  } else {
    keep_if_trained(result, std::move(sequence));
  }
  return result;
}

EncodedRow encode_conversation(PlainRow& row, std::optional<std::int64_t> max_length,
                               const ChatFormat& chat) {
  FieldAudit audit;
  for (const ChatMessage& message : row.conversation.messages) {
    for (auto field = message.extras.begin(); field != message.extras.end(); ++field) {
      if (!is_blank(*field) && audit.has_room() && !chat.reads(field.key())) {
        audit.note_unused(field.key());
      }
    }
  }
  PromptHabits habits = PromptHabits::of(row.conversation);
  EncodedConversation encoded = max_length
                                    ? chat.encode_turns(std::move(row.conversation), *max_length)
                                    : chat.encode_question(std::move(row.conversation));
  return {.sequences = std::move(encoded.sequences),
          .lost_targets = encoded.lost_targets,
          .turns = std::move(encoded.turns),
          .question = {std::move(encoded.prompt), chat.is_raw()},
          .caveats = std::move(encoded.caveats),
          .unused_fields = std::move(audit.unused),
          .habits = std::move(habits),
          .templated = true,
          .declined_system = encoded.declined_system};
}

bool asks_nothing(const Conversation& conversation) {
  const std::vector<ChatMessage>& messages = conversation.messages;
  const bool is_one_question =
      messages.size() == 1 || (messages.size() == 2 && messages[1].speaker == Speaker::Assistant);
  return is_one_question && messages[0].speaker == Speaker::User &&
         trim_space(messages[0].content.text).empty();
}

void check_untemplated(const PlainRow& row, const ChatFormat& chat) {
  for (const ChatMessage& message : row.conversation.messages) {
    if (row.could_be_raw && !chat.is_raw() && message.speaker == Speaker::User &&
        chat.looks_templated(message.content.text)) {
      fail_input(
          "the prompt has been through a chat template already; add @raw to use it as it is");
    }
  }
}

// A model that was trained with --raw or --prompt-template reads rows so without the flag.
void apply_saved_prompt(PlainRow& row, RowUse use, const ChatFormat* chat) {
  if (row.form != Form::Conversation) return;
  const bool is_raw = (use != RowUse::Training || row.conversation.messages.size() == 2) &&
                      chat->takes_raw(row.conversation, row.could_be_raw);
  if (!is_raw) check_untemplated(row, *chat);
  if (!row.frame) row.frame = chat->add_frame(row.conversation);
  if (!is_raw) return;
  row.form = Form::RawPair;
  for (ChatMessage& message : row.conversation.messages) {
    row.segments.push_back({std::move(message.content.text), message.trained});
  }
}

}  // namespace

EncodedRow encode_for_training(PlainRow& row, const DataSettings& settings,
                               const ChatFormat* chat) {
  EncodedRow result;
  if (!row.trained) return result;
  apply_saved_prompt(row, RowUse::Training, chat);
  if (row.form == Form::Tokens) {
    result = encode_tokens(std::move(row.sequences), settings);
  } else if (row.form == Form::Segments) {
    result = encode_tokens({join_segments(row.segments, *chat)}, settings);
  } else if (row.form == Form::Text) {
    result = encode_text(row.segments.front().text, settings.max_length, *chat);
  } else if (row.form == Form::RawPair) {
    result = encode_raw_pair(row, settings.max_length, *chat);
  } else {
    result = encode_conversation(row, settings.max_length, *chat);
  }
  if (row.frame) result.habits.shared.frame = std::move(*row.frame);
  for (const LabelledSequence& sequence : result.sequences) {
    check_vocabulary(sequence.tokens, false, settings.vocabulary);
    result.targets += count_targets(sequence);
  }
  row.segments.clear();
  return result;
}

EncodedRow encode_for_generation(PlainRow& row, const DataSettings& settings,
                                 const ChatFormat* chat) {
  EncodedRow result{.question = Question{.raw = true}};
  if (row.form == Form::Conversation && asks_nothing(row.conversation)) {
    throw BlankRow("the prompt is empty");
  }
  apply_saved_prompt(row, RowUse::Generation, chat);
  if (row.form == Form::Tokens) {
    if (row.sequences.size() > 1) fail_input("it holds several sequences, and a prompt is one");
    if (!row.sequences.empty()) result.question.prompt = std::move(row.sequences[0].tokens);
  } else if (row.form == Form::Segments) {
    result.question.prompt = join_segments(row.segments, *chat).tokens;
  } else if (row.form == Form::Conversation) {
    result = encode_conversation(row, std::nullopt, *chat);
  } else {
    result.question.prompt = chat->encode_raw_prompt(row.segments.front().text);
    if (row.form == Form::RawPair)
      result.habits = PromptHabits::of_raw(row.segments[0].text, *chat);
  }
  if (row.frame) result.habits.shared.frame = std::move(*row.frame);
  if (result.question.prompt.empty()) throw BlankRow("the prompt has no tokens");
  check_vocabulary(result.question.prompt, false, settings.vocabulary);
  return result;
}

std::int64_t count_targets(const LabelledSequence& sequence) {
  return std::ssize(sequence.labels) -
         std::count(sequence.labels.begin(), sequence.labels.end(), kNoLabel);
}

}  // namespace graft
