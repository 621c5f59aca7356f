#pragma once

#include <optional>

#include "chat/usage/saved_usage.h"
#include "data/dataset.h"
#include "families/model_spec.h"
#include "graft/options.h"

namespace graft {

/// `--max-length`, with its default.
std::int64_t max_length_of(const DataOptions& data, Index max_positions);

/// Turns a model's text into tokens. The tokenizer and template load on first need, since rows of
/// `input_ids` need neither.
class TextFrontEnd {
 public:
  /// `unix_time` pins the date that a template may print.
  TextFrontEnd(Usage usage, const ModelSpec& spec, Reporter& reporter,
               std::optional<std::int64_t> unix_time = {});

  bool has_tokenizer() const;
  const ChatFormat& chat();
  bool is_loaded() const { return chat_.has_value(); }

  /// Both warn about chat options that had no effect on the rows.
  Dataset load(const DataOptions& data, int threads, bool keep_questions = false);
  std::vector<Question> questions(const DataOptions& data, int threads, PromptHabits& habits);

  /// Throws InputError if rows were cut or dropped under a length that the user did not choose.
  void check_rows_are_whole(const Dataset& rows, const DataOptions& data) const;

  /// What goes with a model that was trained on rows of these `habits`, read as `data` says. Rows
  /// that are loaded later get the system message and the variables that all of those share.
  SavedUsage usage_after(const PromptHabits& habits, const DataOptions& data);

  /// Warns if chat options were given although `what` uses no template.
  void warn_if_chat_options(std::string_view what) const;
  /// Shows, once, a saved prompt template that one message cannot fill.
  void note_unused_prompt_template();

 private:
  DataSettings settings(const DataOptions& data, int threads) const;

  Usage usage_;
  Index vocabulary_;
  Index max_positions_;
  bool learned_positions_;
  std::optional<std::int64_t> unix_time_;
  Reporter& reporter_;
  std::optional<ChatFormat> chat_;
  bool noted_ = false;
};

}  // namespace graft
