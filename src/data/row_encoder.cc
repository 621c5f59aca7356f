#include "data/row_encoder.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "base/error.h"
#include "data/row_kind.h"
#include "text/chat_messages.h"

namespace graft {
namespace {

using Form = PlainRow::Form;

const std::string& text_in(const PlainRow& row, const char* name) {
  return row.fields[name].get_ref<const std::string&>();
}

std::optional<std::vector<TokenId>> numbers_in(const PlainRow& row, const char* name) {
  const Json& given = row.fields[name];
  const Json unwrapped = given.is_string() ? unwrap_json(given, name) : Json();
  const Json& list = given.is_string() ? unwrapped : given;
  if (list.is_null()) return std::nullopt;
  if (!list.is_array())
    fail_input("`{}` must be a list of numbers, not {}", name, list.type_name());
  std::vector<TokenId> numbers;
  numbers.reserve(list.size());
  for (const Json& item : list) {
    const double number = item.is_number() ? item.get<double>() : 0.5;
    if (std::abs(number) > std::numeric_limits<TokenId>::max()) {
      fail_input("`{}` holds {}, which is beyond any vocabulary", name, dump_json(item));
    }
    if (static_cast<TokenId>(number) != number) {
      fail_input("`{}` must hold whole numbers, not {:.40}", name, dump_json(item));
    }
    numbers.push_back(static_cast<TokenId>(number));
  }
  return numbers;
}

LabelledSequence given_tokens(const PlainRow& row) {
  const auto tokens = numbers_in(row, "input_ids").value_or(std::vector<TokenId>());
  const auto beside_tokens = [&](const char* name) {
    auto numbers = numbers_in(row, name);
    if (numbers && numbers->size() != tokens.size()) {
      fail_input("`{}` has {} entries and `input_ids` has {}; they must be equally long", name,
                 numbers->size(), tokens.size());
    }
    return numbers;
  };
  const std::vector<TokenId> labels = beside_tokens("labels").value_or(tokens);
  const auto mask = beside_tokens("attention_mask");
  if (!mask) return {tokens, labels};
  LabelledSequence unpadded;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if ((*mask)[i] == 0) continue;
    if ((*mask)[i] != 1) fail_input("`attention_mask` must hold 0 or 1, not {}", (*mask)[i]);
    unpadded.tokens.push_back(tokens[i]);
    unpadded.labels.push_back(labels[i]);
  }
  return unpadded;
}

void check_vocabulary(const std::vector<TokenId>& ids, bool are_labels, std::int64_t vocabulary) {
  for (const TokenId id : ids) {
    if ((id >= 0 && id < vocabulary) || (are_labels && id == kNoLabel)) continue;
    fail_input(
        "{} {} is outside the model's vocabulary of {} tokens; use the tokenizer that belongs to "
        "this model",
        are_labels ? "label" : "token id", id, vocabulary);
  }
}

void end_with_eos(std::vector<TokenId>& tokens, const ChatFormat& chat) {
  const std::optional<TokenId> eos = chat.assets().eos;
  if (!eos)
    fail_input("the tokenizer has no eos_token to end it; set one in tokenizer_config.json");
  if (tokens.empty() || tokens.back() != *eos) tokens.push_back(*eos);
}

// Nothing comes before a first token, so nothing predicts it.
void keep_if_trained(EncodedRow& result, LabelledSequence sequence) {
  if (!sequence.labels.empty()) sequence.labels.front() = kNoLabel;
  if (count_targets(sequence) > 0) result.sequences.push_back(std::move(sequence));
}

EncodedRow encode_tokens(const PlainRow& row, const DataSettings& settings) {
  EncodedRow result;
  LabelledSequence sequence = given_tokens(row);
  check_vocabulary(sequence.tokens, false, settings.vocabulary);
  check_vocabulary(sequence.labels, true, settings.vocabulary);
  if (std::ssize(sequence.tokens) > settings.max_length) {
    result.lost_targets = count_targets(sequence);
    sequence.tokens.resize(settings.max_length);
    sequence.labels.resize(settings.max_length);
    result.lost_targets -= count_targets(sequence);
  }
  keep_if_trained(result, std::move(sequence));
  return result;
}

EncodedRow encode_text(const std::string& text, std::int64_t max_length, const ChatFormat& chat) {
  EncodedRow result;
  if (trim_space(text).empty()) return result;
  std::vector<TokenId> tokens = chat.encode_raw_prompt(text);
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

Question raw_question(const PlainRow& row, const ChatFormat& chat) {
  Question question{.prompt = chat.encode_raw_prompt(text_in(row, "prompt")), .raw = true};
  if (row.fields.contains("completion")) question.answer = final_answer(text_in(row, "completion"));
  return question;
}

EncodedRow encode_raw_pair(const PlainRow& row, std::int64_t max_length, const ChatFormat& chat) {
  EncodedRow result{.question = raw_question(row, chat)};
  std::vector<TokenId> answer = chat.assets().tokenizer.encode(text_in(row, "completion"));
  if (answer.empty()) result.caveats.push_back(kEmptyAnswerCaveat);
  end_with_eos(answer, chat);
  LabelledSequence sequence{.tokens = result.question->prompt};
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

EncodedRow from_conversation(EncodedConversation encoded) {
  return {.sequences = std::move(encoded.sequences),
          .lost_targets = encoded.lost_targets,
          .question = Question{std::move(encoded.prompt), std::move(encoded.answer)},
          .caveats = std::move(encoded.caveats),
          .templated = true,
          .declined_system = encoded.declined_system};
}

}  // namespace

EncodedRow encode_for_training(const PlainRow& row, const DataSettings& settings,
                               const ChatFormat* chat) {
  EncodedRow result;
  if (row.form == Form::Tokens) {
    result = encode_tokens(row, settings);
  } else if (row.form == Form::Text) {
    result = encode_text(text_in(row, "text"), settings.max_length, *chat);
  } else if (row.form == Form::RawPair) {
    result = encode_raw_pair(row, settings.max_length, *chat);
  } else {
    result = from_conversation(chat->encode_turns(row.fields, settings.max_length));
  }
  for (const LabelledSequence& sequence : result.sequences) {
    check_vocabulary(sequence.tokens, false, settings.vocabulary);
    result.targets += count_targets(sequence);
  }
  return result;
}

EncodedRow encode_for_generation(const PlainRow& row, const DataSettings& settings,
                                 const ChatFormat* chat) {
  EncodedRow result;
  if (row.form == Form::Tokens) {
    result.question = {.prompt = given_tokens(row).tokens, .raw = true};
  } else if (row.form == Form::Text) {
    result.question = {.prompt = chat->encode_raw_prompt(text_in(row, "text")), .raw = true};
  } else if (row.form == Form::RawPair) {
    result.question = raw_question(row, *chat);
  } else {
    result = from_conversation(chat->encode_question(row.fields));
  }
  if (result.question->prompt.empty()) fail_input("the prompt has no tokens");
  check_vocabulary(result.question->prompt, false, settings.vocabulary);
  return result;
}

std::int64_t count_targets(const LabelledSequence& sequence) {
  return std::ssize(sequence.labels) -
         std::count(sequence.labels.begin(), sequence.labels.end(), kNoLabel);
}

}  // namespace graft
