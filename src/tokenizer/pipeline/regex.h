#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "base/text_range.h"
#include "base/utf8.h"

namespace graft {

/// Working memory for searches, for one thread. Searches may nest.
class RegexScratch {
 public:
  RegexScratch();
  ~RegexScratch();

 private:
  friend class Regex;
  struct State;
  std::unique_ptr<State> state_;
};

/// A pattern in Oniguruma's syntax, which `tokenizers` uses, run by PCRE2. Cheap to copy.
class Regex {
 public:
  /// Throws InputError if the pattern is malformed, or the two engines would read it differently.
  explicit Regex(std::string_view pattern);

  /// Matches exactly `text`.
  static Regex literal(std::string_view text);

  /// Calls `visit(TextRange)` for each match in valid UTF-8. Throws InputError at a limit.
  template <class Visit>
  void for_each_match(std::string_view text, RegexScratch& scratch, const Visit& visit) const {
    std::size_t last_end = std::string_view::npos;
    for (std::size_t from = 0; !text.empty();) {
      const std::optional<TextRange> match = find(text, from, scratch);
      if (!match) return;
      // An empty match does not count where the last one ended.
      if (match->end != last_end) visit(*match);
      if (match->end == text.size()) return;
      from = last_end = match->end;
      if (match->begin == match->end) from += utf8::character_at(text, from).size;
    }
  }

 private:
  std::optional<TextRange> find(std::string_view text, std::size_t from,
                                RegexScratch& scratch) const;

  struct Program;
  std::shared_ptr<const Program> program_;
};

}  // namespace graft
