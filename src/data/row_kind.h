#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "data/dataset.h"

namespace graft {

/// Rows that are read for generation need no answer.
enum class RowUse { Training, Generation };

/// A row reduced to one of four forms, whatever its fields were called.
struct PlainRow {
  enum class Form { Tokens, Text, RawPair, Conversation };

  Form form = Form::Text;
  /// Tokens: `input_ids`, and perhaps `labels` and `attention_mask`. Text: `text`. RawPair:
  /// `prompt`, and perhaps `completion`. Conversation: what ChatFormat takes.
  Json fields;
  /// The kind of row, in the user's terms: "`question` + `answer`".
  std::string kind;
  std::vector<std::string> unused_fields;
  std::vector<std::string_view> caveats;
};

/// Detects the kind of `row`, an object. Throws InputError if it has none.
PlainRow plain_row(Json row, const DataSettings& settings, RowUse use);

/// Whether a row with fields of these names has a kind.
bool names_a_kind(const std::vector<std::string>& names, const DataSettings& settings, RowUse use);

/// "`a`, `b` and 3 more".
std::string list_names(const std::vector<std::string>& names);

}  // namespace graft
