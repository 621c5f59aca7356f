#pragma once

#include <string>
#include <vector>

#include "chat/conversation/field_set.h"
#include "graft/error.h"

namespace graft {

/// One row shows that the others are misread too, so it may not be skipped.
class MisreadData : public InputError {
 public:
  using InputError::InputError;
};

/// The columns `A`, `B`, ..., or the same after `option_`, `choice_`, `answer_` or `op`.
std::vector<NamedValue> choice_columns(const FieldSet& fields);

/// The options of a multiple-choice question. All throw InputError.
class AnswerChoices {
 public:
  AnswerChoices() = default;

  /// A list of texts, a list or an object of labelled ones, or a list of texts beside one of
  /// labels.
  explicit AnswerChoices(const NamedValue& field);

  /// From a row's list, or else its columns.
  static AnswerChoices take_from(FieldSet& fields);

  bool empty() const { return texts_.empty(); }

  /// "A. Mars\nB. Jupiter".
  std::string listed() const;

  /// Turns an index, counted from 0, into its line of `listed`. Any other answer stays as it is.
  void spell_out(const NamedValue& answer) const;

 private:
  void add(const Json& label, const Json& text);
  std::string line(std::size_t index) const;

  std::vector<std::string> labels_;
  std::vector<std::string> texts_;
  bool are_numbers_ = false;
};

}  // namespace graft
