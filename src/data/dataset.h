#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chat/usage/usage_record.h"
#include "data/prompt_habits.h"
#include "data/spill_file.h"
#include "graft/options.h"
#include "graft/reporter.h"

namespace graft {

struct DataSettings {
  DataOptions options;
  /// The option, with its default.
  std::int64_t max_length = 8192;
  /// The model's; a token id from here on is an error.
  std::int64_t vocabulary = 0;
  int threads = 1;
  /// Also keep each row's turns.
  bool keep_questions = false;
  /// Those of the model's training, for rows that have them.
  Columns saved_columns;
};

/// Gives the chat format on first need, since `input_ids` rows need no tokenizer.
using ChatFormatSource = std::function<const ChatFormat&()>;

/// What generation starts from, for one row.
struct Question {
  std::vector<TokenId> prompt;
  /// The prompt had no template, so the answer continues its text.
  bool raw = false;
  /// Why the row has no prompt, if it has none.
  std::string error;
  /// The error is that the row is blank.
  bool is_blank = false;
};

/// What a row says should be answered.
struct RowTurns {
  std::vector<TrainedTurn> turns;
  /// As in Question.
  bool raw = false;
};

/// Of the data's own rows, which count a split text once.
struct RowCounts {
  std::int64_t all = 0;
  /// Those of which nothing is left, and those that lost their end to `max_length`.
  std::int64_t dropped = 0;
  std::int64_t cut = 0;
  /// Of the dropped ones, those that `max_length` left nothing of.
  std::int64_t too_long = 0;
};

struct RowSize {
  std::int64_t tokens = 0;
  /// Trained tokens, counted after the shift.
  std::int64_t targets = 0;
  std::int64_t longest_sequence = 0;
  std::int64_t shortest_sequence = std::numeric_limits<std::int32_t>::max();
};

/// A data file as tokens. They lie in a SpillFile; beyond that, memory holds a few numbers a row.
class Dataset {
 public:
  /// Reads and checks the whole file. Throws InputError for a bad row, or if no row is left.
  static Dataset load(const DataSettings& settings, const ChatFormatSource& chat,
                      Reporter& reporter);

  /// A row for each sequence, all of which have a trained token.
  static Dataset of(std::span<const LabelledSequence> sequences);

  std::int64_t rows() const;
  RowSize size(std::int64_t row) const;

  /// The file's own rows include those that were dropped, and count a split text once.
  std::int64_t file_rows() const { return counts_.all; }
  const RowCounts& counts() const { return counts_; }
  std::int64_t file_row(std::int64_t row) const { return sizes_.at(row).file_row; }

  /// Each sequence has a trained token, and its first label is kNoLabel.
  std::vector<LabelledSequence> read(std::int64_t row) const;

  /// Needs `keep_questions`. Throws InputError for kinds of row that ask nothing.
  RowTurns turns(std::int64_t row) const;

  /// A hash of all tokens and labels, by which a resumed run knows its data.
  std::uint64_t fingerprint() const;

  /// Whether any row went through the chat template.
  bool uses_template() const { return habits_.conversations > 0; }
  const PromptHabits& habits() const { return habits_; }

 private:
  struct StoredSize {
    std::int32_t tokens = 0;
    std::int32_t targets = 0;
    std::int32_t longest_sequence = 0;
    std::int32_t shortest_sequence = std::numeric_limits<std::int32_t>::max();
    std::int64_t file_row = 0;
  };

  Dataset() = default;
  void add(std::span<const LabelledSequence> sequences, std::int64_t file_row);

  std::string name_;
  SpillFile rows_;
  std::optional<SpillFile> turns_;
  std::deque<StoredSize> sizes_;
  RowCounts counts_;
  std::uint64_t fingerprint_ = 0;
  PromptHabits habits_;
};

/// One question for each row of the data, be it bad or blank. Rows need no answer. Throws
/// InputError if no row has a prompt.
std::vector<Question> read_questions(const DataSettings& settings, const ChatFormatSource& chat,
                                     Reporter& reporter, PromptHabits& habits);

}  // namespace graft
