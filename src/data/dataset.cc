#include "data/dataset.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/hash.h"
#include "data/row_stream.h"
#include "data/sources.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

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

void pack_text(const std::string& text, Words& words) {
  words.push_back(static_cast<std::uint32_t>(text.size()));
  const std::size_t at = words.size();
  words.resize(at + ceil_div(std::ssize(text), sizeof(std::uint32_t)));
  std::memcpy(words.data() + at, text.data(), text.size());
}

std::string unpack_text(const Words& words, std::size_t& at) {
  const std::size_t size = words[at++];
  std::string text(reinterpret_cast<const char*>(words.data() + at), size);
  at += ceil_div(std::ssize(text), sizeof(std::uint32_t));
  return text;
}

Words pack_turns(const EncodedRow& row) {
  Words words = {row.templated ? 0U : 1U};
  for (const TrainedTurn& turn : row.turns) {
    words.insert(words.end(), {static_cast<std::uint32_t>(turn.sequence),
                               static_cast<std::uint32_t>(turn.prompt_length),
                               static_cast<std::uint32_t>(turn.syntax)});
    pack_text(turn.answer, words);
    pack_text(turn.calls, words);
  }
  return words;
}

RowTurns unpack_turns(const Words& words) {
  RowTurns row{.raw = words[0] != 0};
  for (std::size_t at = 1; at < words.size();) {
    TrainedTurn& turn = row.turns.emplace_back();
    turn.sequence = words[at++];
    turn.prompt_length = words[at++];
    turn.syntax = static_cast<CallSyntax>(words[at++]);
    turn.answer = unpack_text(words, at);
    turn.calls = unpack_text(words, at);
  }
  return row;
}

}  // namespace

Dataset Dataset::load(const DataSettings& settings, const ChatFormatSource& chat,
                      Reporter& reporter) {
  ensure(settings.vocabulary <= kMaxVocabulary, "token ids that leave room for a tag");
  Dataset data;
  data.name_ = data_name(data_names(settings.options));
  if (settings.keep_questions) data.turns_.emplace();
  data.counts_ =
      stream_rows(settings, RowUse::Training, chat, reporter, [&](const EncodedRow& row) {
        data.habits_.add(row.habits);
        const std::span sequences(row.sequences);
        const std::size_t per_row = row.split ? 1 : sequences.size();
        for (std::size_t first = 0; first < sequences.size(); first += per_row) {
          data.add(sequences.subspan(first, per_row), row.index);
          if (data.turns_) data.turns_->append(pack_turns(row));
        }
      });
  return data;
}

Dataset Dataset::of(std::span<const LabelledSequence> sequences) {
  Dataset data;
  for (const LabelledSequence& sequence : sequences) data.add({&sequence, 1}, data.counts_.all++);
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
    size.shortest_sequence = std::min(size.shortest_sequence, length);
  }
  sizes_.push_back(size);
  rows_.append(words);
  fingerprint_ = hash_bytes(std::as_bytes(std::span(words)), fingerprint_);
}

std::int64_t Dataset::rows() const { return std::ssize(sizes_); }

RowSize Dataset::size(std::int64_t row) const {
  const StoredSize& size = sizes_.at(row);
  return {size.tokens, size.targets, size.longest_sequence, size.shortest_sequence};
}

std::vector<LabelledSequence> Dataset::read(std::int64_t row) const {
  return unpack_sequences(rows_.read(row));
}

RowTurns Dataset::turns(std::int64_t row) const {
  ensure(turns_.has_value(), "a dataset that kept its turns");
  RowTurns turns = unpack_turns(turns_->read(row));
  if (turns.turns.empty()) {
    fail_input(
        "{}: rows of `text` or `input_ids` have no answer for an exact match; use conversations, "
        "or prompts with completions",
        name_);
  }
  return turns;
}

std::uint64_t Dataset::fingerprint() const { return fingerprint_; }

std::vector<Question> read_questions(const DataSettings& settings, const ChatFormatSource& chat,
                                     Reporter& reporter, PromptHabits& habits) {
  std::vector<Question> questions;
  stream_rows(settings, RowUse::Generation, chat, reporter, [&](EncodedRow& row) {
    questions.push_back(std::move(row.question));
    habits.add(row.habits);
  });
  return questions;
}

}  // namespace graft
