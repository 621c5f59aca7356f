#include "tokenizer/pipeline/pre_tokenizer.h"

#include <utility>

#include "tokenizer/pipeline/byte_alphabet.h"

namespace graft {
namespace {

// Whether two neighbouring stretches, each a delimiter or not, stay in one piece.
bool stay_together(Split::Behavior behavior, bool left, bool right) {
  switch (behavior) {
    case Split::Behavior::MergedWithPrevious:
      return !left && right;
    case Split::Behavior::MergedWithNext:
      return left && !right;
    case Split::Behavior::Contiguous:
      return left == right;
    default:
      return false;
  }
}

}  // namespace

PreTokenizer::PreTokenizer(std::span<const PreTokenizerStep> steps, RegexScratch& scratch,
                           WordSink sink)
    : steps_(steps), scratch_(&scratch), sink_(std::move(sink)), buffers_(steps.size()) {}

void PreTokenizer::pass(std::size_t stage, std::string_view piece, bool is_first) {
  if (piece.empty()) return;
  if (stage == steps_.size()) return sink_(piece);
  std::visit([&](const auto& step) { run(step, stage, piece, is_first); }, steps_[stage]);
}

void PreTokenizer::run(const Split& step, std::size_t stage, std::string_view piece,
                       bool is_first) {
  TextRange held;
  bool was_delimiter = false;
  const auto release = [&] {
    if (step.behavior != Split::Behavior::Removed || !was_delimiter) {
      pass(stage + 1, piece.substr(held.begin, held.end - held.begin), is_first && held.begin == 0);
    }
    held.begin = held.end;
  };
  const auto extend = [&](std::size_t end, bool is_match) {
    const bool is_delimiter = is_match != step.invert;
    if (!stay_together(step.behavior, was_delimiter, is_delimiter)) release();
    held.end = end;
    was_delimiter = is_delimiter;
  };
  step.pattern.for_each_match(piece, *scratch_, [&](TextRange match) {
    if (match.begin > held.end) extend(match.begin, false);
    extend(match.end, true);
  });
  if (held.end < piece.size()) extend(piece.size(), false);
  release();
}

void PreTokenizer::run(const EnsurePrefix& step, std::size_t stage, std::string_view piece,
                       bool is_first) {
  if ((is_first || !step.first_only) && !piece.starts_with(step.text)) {
    piece = buffers_[stage].assign(step.text).append(piece);
  }
  pass(stage + 1, piece, is_first);
}

void PreTokenizer::run(const ReplaceSpaces& step, std::size_t stage, std::string_view piece,
                       bool is_first) {
  std::string& buffer = buffers_[stage];
  buffer.clear();
  for (const char byte : piece) {
    if (byte == ' ') {
      buffer += step.text;
    } else {
      buffer += byte;
    }
  }
  pass(stage + 1, buffer, is_first);
}

void PreTokenizer::run(const SpellBytes& /*step*/, std::size_t stage, std::string_view piece,
                       bool is_first) {
  std::string& buffer = buffers_[stage];
  if (buffer.size() < 2 * piece.size()) buffer.resize(2 * piece.size());
  char* end = buffer.data();
  for (const char byte : piece) {
    const char16_t letter = kLetterOfByte[static_cast<std::uint8_t>(byte)];
    if (letter >= 0x80) *end++ = static_cast<char>(0xC0 | letter >> 6);
    *end++ = static_cast<char>(letter >= 0x80 ? 0x80 | (letter & 0x3F) : letter);
  }
  pass(stage + 1, {buffer.data(), end}, is_first);
}

}  // namespace graft
