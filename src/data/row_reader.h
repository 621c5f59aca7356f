#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/conversation/conversation.h"
#include "data/prompt_template.h"
#include "data/token_rows.h"
#include "graft/options.h"

namespace graft {

/// A row in one of five forms, whatever its fields were called.
struct PlainRow {
  enum class Form { Tokens, Segments, Text, RawPair, Conversation };

  Form form = Form::Text;
  /// Tokens.
  std::vector<LabelledSequence> sequences;
  /// Segments; the one of Text; a RawPair's prompt and, if it has one, its completion.
  std::vector<TextSegment> segments;
  Conversation conversation;
  /// The conversation's last question is a field's text, which --raw could take as it is.
  bool could_be_raw = false;
  /// Set once a prompt template has been applied.
  std::optional<PromptFrame> frame;
  /// False if the row's own mask leaves it out.
  bool trained = true;
  /// The kind of row, in the user's terms: "`question` + `answer`".
  std::string kind;
  std::vector<std::string> unused_fields;
  std::vector<std::string_view> caveats;
};

/// Finds what rows mean. Immutable, and safe to use from many threads.
class RowReader {
 public:
  /// Throws InputError for options that contradict each other.
  RowReader(const DataOptions& options, RowUse use);

  /// `row` is an object. Throws InputError if it has no known form, or a field that would be lost.
  PlainRow read(Json row) const;

  /// How many of the columns that the options name are among `names`.
  enum class Fit { None, Some, All };
  Fit fit(const std::vector<std::string>& names) const;

  /// Whether a table with these columns would have rows of a known form.
  bool knows_columns(const std::vector<std::string>& names) const;

 private:
  class Reading;

  const DataOptions& options_;
  RowUse use_;
  std::optional<PromptTemplate> prompt_template_;
  std::string template_option_;
  std::vector<std::string> ignored_;
};

}  // namespace graft
