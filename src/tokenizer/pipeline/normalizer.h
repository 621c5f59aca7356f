#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/text_range.h"
#include "tokenizer/pipeline/regex.h"

namespace graft {

struct UnicodeForm {
  bool compose = true;
  bool compatibility = false;
};

/// Put before a text that is not empty.
struct Prepend {
  std::string text;
};

struct Replace {
  Regex pattern;
  std::string text;
};

using NormalizerStep = std::variant<UnicodeForm, Prepend, Replace>;

/// A stretch of text that a step rewrote.
struct TextEdit {
  TextRange before;
  TextRange after;
};

/// Each step's edits, in order.
using EditHistory = std::vector<std::vector<TextEdit>>;

/// Applies `steps` to valid UTF-8, noting in `history`, if given, what they changed.
std::string normalize(std::span<const NormalizerStep> steps, std::string_view text,
                      RegexScratch& scratch, EditHistory* history = nullptr);

/// The bytes of the original text that became `range` of the normalized one.
TextRange original_range(const EditHistory& history, TextRange range);

}  // namespace graft
