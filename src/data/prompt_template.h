#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "chat/prompt_frame.h"

namespace graft {

/// --prompt-template: text with fields' names in braces. `{{` and `}}` are braces, and `\n`, `\t`
/// and `\\` are what they are in C, since a shell passes them on as they were typed.
class PromptTemplate {
 public:
  /// Throws InputError.
  explicit PromptTemplate(std::string_view text);

  const std::vector<std::string>& fields() const { return fields_; }
  /// Empty if there are several fields, since one message cannot fill them.
  PromptFrame frame() const;

  std::string fill(FunctionRef<std::string(const std::string& field)> text_of_field) const;

 private:
  /// One before each field, and one after the last.
  std::vector<std::string> texts_ = {""};
  std::vector<std::string> fields_;
};

}  // namespace graft
