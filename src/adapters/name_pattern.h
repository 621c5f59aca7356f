#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace graft {

/// One of the Python regular expressions with which PEFT picks modules.
class NamePattern {
 public:
  /// Throws InputError, beginning with `source`, if the pattern is malformed.
  NamePattern(std::string_view pattern, std::string source);

  /// Python's `re.fullmatch`. Throws InputError if the pattern backtracks without end.
  bool matches(std::string_view name) const;

 private:
  struct Program;
  std::shared_ptr<const Program> program_;
  std::string source_;
};

}  // namespace graft
