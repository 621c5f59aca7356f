#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/prompt_habits.h"
#include "data/spill_file.h"
#include "graft/options.h"
#include "graft/reporter.h"
#include "usage/usage_record.h"

namespace graft {

struct DataSettings {
  DataOptions options;
  /// The option, with its default.
  std::int64_t max_length = 8192;
  /// The model's; a token id from here on is an error.
  std::int64_t vocabulary = 0;
  int threads = 1;
  /// Also keep each row's Question.
  bool keep_questions = false;
  /// Those of the model's training, for rows that have them.
  Columns saved_columns;
};

/// Gives the chat format on first need, since `input_ids` rows need no tokenizer.
using ChatFormatSource = std::function<const ChatFormat&()>;

/// What generation starts from, and what the row says should follow.
struct Question {
  std::vector<TokenId> prompt;
  /// The last assistant turn, as `final_answer` gives it.
  std::optional<std::string> answer;
  /// The prompt had no template, so the answer continues its text.
  bool raw = false;
};

struct RowSize {
  std::int64_t tokens = 0;
  /// Trained tokens, counted after the shift.
  std::int64_t targets = 0;
  std::int64_t longest_sequence = 0;
};

/// A data file as tokens. They lie in an unnamed temporary file; memory holds a few numbers a row.
class Dataset {
 public:
  /// Reads and checks the whole file. Throws InputError for a bad row, or if no row is left.
  static Dataset load(const DataSettings& settings, const ChatFormatSource& chat,
                      Reporter& reporter);

  std::int64_t rows() const;
  RowSize size(std::int64_t row) const;

  /// The file's own rows include those that were dropped, and count a split text once.
  std::int64_t file_rows() const { return file_rows_; }
  std::int64_t file_row(std::int64_t row) const { return sizes_.at(row).file_row; }

  /// Each sequence has a trained token, and its first label is kNoLabel.
  std::vector<LabelledSequence> read(std::int64_t row) const;

  /// Needs `keep_questions`. Throws InputError for kinds of row that ask nothing.
  Question question(std::int64_t row) const;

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
    std::int64_t file_row = 0;
  };

  Dataset() = default;
  void add(std::span<const LabelledSequence> sequences, std::int64_t file_row);

  std::string name_;
  SpillFile rows_;
  std::optional<SpillFile> questions_;
  std::deque<StoredSize> sizes_;
  std::int64_t file_rows_ = 0;
  std::uint64_t fingerprint_ = 0;
  PromptHabits habits_;
};

/// The prompts of a file, for generation. Rows need no answer.
std::vector<Question> read_questions(const DataSettings& settings, const ChatFormatSource& chat,
                                     Reporter& reporter);

}  // namespace graft
