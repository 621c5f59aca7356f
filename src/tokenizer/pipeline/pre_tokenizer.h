#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tokenizer/pipeline/regex.h"

namespace graft {

/// What the ByteLevel pre-tokenizer means by `use_regex`.
inline constexpr std::string_view kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// Cuts a piece at a pattern's matches, or with `invert` at what lies between them.
struct Split {
  enum class Behavior : std::uint8_t {
    Isolated,
    Removed,
    MergedWithPrevious,
    MergedWithNext,
    Contiguous
  };

  Regex pattern;
  Behavior behavior = Behavior::Isolated;
  bool invert = false;
};

/// Put before each piece, or only the text's first, that does not already begin with it.
struct EnsurePrefix {
  std::string text;
  bool first_only = false;
};

struct ReplaceSpaces {
  std::string text;
};

/// Spells each byte as its letter in the byte-level alphabet.
struct SpellBytes {};

using PreTokenizerStep = std::variant<Split, EnsurePrefix, ReplaceSpaces, SpellBytes>;

/// Cuts texts into the words that BPE sees. For one thread.
class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  PreTokenizer(std::span<const PreTokenizerStep> steps, RegexScratch& scratch, WordSink sink);

  /// `is_first` says that nothing precedes `text`.
  void feed(std::string_view text, bool is_first) { pass(0, text, is_first); }

 private:
  void pass(std::size_t stage, std::string_view piece, bool is_first);
  void run(const Split& step, std::size_t stage, std::string_view piece, bool is_first);
  void run(const EnsurePrefix& step, std::size_t stage, std::string_view piece, bool is_first);
  void run(const ReplaceSpaces& step, std::size_t stage, std::string_view piece, bool is_first);
  void run(const SpellBytes& step, std::size_t stage, std::string_view piece, bool is_first);

  std::span<const PreTokenizerStep> steps_;
  RegexScratch* scratch_;
  WordSink sink_;
  /// One for each step.
  std::vector<std::string> buffers_;
};

}  // namespace graft
