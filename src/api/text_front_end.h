#pragma once

#include <optional>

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
  /// `adapter` may be empty. `unix_time` pins the date that a template may print.
  TextFrontEnd(Path model, const ModelSpec& spec, const ChatOptions& options, Path adapter,
               Reporter& reporter, std::optional<std::int64_t> unix_time = {});

  bool has_tokenizer() const;
  const ChatFormat& chat();
  bool is_loaded() const { return chat_.has_value(); }

  /// Both warn about chat options that had no effect on the rows.
  Dataset load(const DataOptions& data, int threads, bool keep_questions = false);
  std::vector<Question> questions(const DataOptions& data, int threads);

  /// Warns if chat options were given although `what` uses no template.
  void warn_if_chat_options(std::string_view what) const;

 private:
  DataSettings settings(const DataOptions& data, int threads) const;

  Path model_;
  Path adapter_;
  Index vocabulary_;
  Index max_positions_;
  bool learned_positions_;
  ChatSettings chat_settings_;
  Reporter& reporter_;
  std::optional<ChatFormat> chat_;
};

}  // namespace graft
