#include "data/dataset.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/hash.h"
#include "data/row_stream.h"
#include "data/sources.h"

namespace graft {
namespace {

using Words = std::vector<std::uint32_t>;

// A stored token is its id above a tag, so that labels nearly never take room of their own.
enum Tag : std::uint32_t { StartsSequence, Untrained, Trained, LabelFollows };
constexpr int kTagBits = 2;
constexpr std::int64_t kMaxVocabulary = std::int64_t{1} << (32 - kTagBits);

Words pack_sequences(std::span<const LabelledSequence> sequences) {
  Words words;
  for (const auto& [tokens, labels] : sequences) {
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      Tag tag = labels[i] == tokens[i] ? Trained : LabelFollows;
      if (labels[i] == kNoLabel) tag = Untrained;
      if (i == 0) tag = StartsSequence;
      words.push_back(static_cast<std::uint32_t>(tokens[i]) << kTagBits | tag);
      if (tag == LabelFollows) words.push_back(labels[i]);
    }
  }
  return words;
}

std::vector<LabelledSequence> unpack_sequences(const Words& words) {
  std::vector<LabelledSequence> sequences;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const auto token = static_cast<TokenId>(words[i] >> kTagBits);
    const std::uint32_t tag = words[i] % (1U << kTagBits);
    if (tag == StartsSequence) sequences.emplace_back();
    TokenId label = tag == Trained ? token : kNoLabel;
    if (tag == LabelFollows) label = static_cast<TokenId>(words[++i]);
    sequences.back().tokens.push_back(token);
    sequences.back().labels.push_back(label);
  }
  return sequences;
}

// `raw`, the answer's bytes and the prompt's tokens as counts, then the prompt and the answer.
constexpr std::size_t kQuestionHeader = 3;

Words pack_question(const std::optional<Question>& question) {
  if (!question) return {};
  const std::string answer = question->answer.value_or("");
  Words words = {question->raw ? 1U : 0U, static_cast<std::uint32_t>(answer.size()),
                 static_cast<std::uint32_t>(question->prompt.size())};
  words.insert(words.end(), question->prompt.begin(), question->prompt.end());
  const std::size_t answer_at = words.size();
  words.resize(answer_at + ceil_div(std::ssize(answer), sizeof(std::uint32_t)));
  std::memcpy(words.data() + answer_at, answer.data(), answer.size());
  return words;
}

Question unpack_question(const Words& words) {
  const std::span prompt(words.data() + kQuestionHeader, words[2]);
  const auto* answer = reinterpret_cast<const char*>(prompt.data() + prompt.size());
  return {{prompt.begin(), prompt.end()}, std::string(answer, words[1]), words[0] != 0};
}

}  // namespace

Dataset Dataset::load(const DataSettings& settings, const ChatFormatSource& chat,
                      Reporter& reporter) {
  ensure(settings.vocabulary <= kMaxVocabulary, "token ids that leave room for a tag");
  Dataset data;
  data.name_ = data_name(data_paths(settings.options));
  if (settings.keep_questions) data.questions_.emplace();
  data.file_rows_ = stream_training_rows(settings, chat, reporter, [&](const EncodedRow& row) {
    data.habits_.add(row.habits);
    const std::span sequences(row.sequences);
    const std::size_t per_row = row.split ? 1 : sequences.size();
    for (std::size_t first = 0; first < sequences.size(); first += per_row) {
      data.add(sequences.subspan(first, per_row), row.index);
      if (data.questions_) data.questions_->append(pack_question(row.question));
    }
  });
  data.rows_.flush();
  if (data.questions_) data.questions_->flush();
  return data;
}

void Dataset::add(std::span<const LabelledSequence> sequences, std::int64_t file_row) {
  const Words words = pack_sequences(sequences);
  ensure(words.size() <= std::numeric_limits<std::int32_t>::max(), "a row of under 2^31 tokens");
  StoredSize size{.file_row = file_row};
  for (const LabelledSequence& sequence : sequences) {
    const auto length = static_cast<std::int32_t>(sequence.tokens.size());
    size.tokens += length;
    size.targets += static_cast<std::int32_t>(count_targets(sequence));
    size.longest_sequence = std::max(size.longest_sequence, length);
  }
  sizes_.push_back(size);
  rows_.append(words);
  fingerprint_ = hash_bytes(std::as_bytes(std::span(words)), fingerprint_);
}

std::int64_t Dataset::rows() const { return std::ssize(sizes_); }

RowSize Dataset::size(std::int64_t row) const {
  const StoredSize& size = sizes_.at(row);
  return {size.tokens, size.targets, size.longest_sequence};
}

std::vector<LabelledSequence> Dataset::read(std::int64_t row) const {
  return unpack_sequences(rows_.read(row));
}

Question Dataset::question(std::int64_t row) const {
  ensure(questions_.has_value(), "a dataset that kept its questions");
  const Words words = questions_->read(row);
  if (words.empty()) {
    fail_input(
        "{}: rows of `text` or `input_ids` have no answer for an exact match; use conversations, "
        "or prompts with completions",
        name_);
  }
  return unpack_question(words);
}

std::uint64_t Dataset::fingerprint() const { return fingerprint_; }

std::vector<Question> read_questions(const DataSettings& settings, const ChatFormatSource& chat,
                                     Reporter& reporter) {
  std::vector<Question> questions;
  stream_generation_rows(settings, chat, reporter,
                         [&](EncodedRow& row) { questions.push_back(std::move(*row.question)); });
  return questions;
}

}  // namespace graft
