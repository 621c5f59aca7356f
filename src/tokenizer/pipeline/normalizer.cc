#include "tokenizer/pipeline/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "base/utf8.h"
#include "platform/error.h"

namespace graft {
namespace {

// NFKD makes a text at most 11 times as long.
constexpr std::size_t kMaxGrowth = 32;
constexpr std::size_t kGrowthAllowance = 1024;

// Copies a text, with replacements given from left to right.
class Rewriter {
 public:
  Rewriter(std::string_view text, std::size_t max_size, std::vector<TextEdit>* edits)
      : text_(text), max_size_(max_size), edits_(edits) {
    result_.reserve(text.size());
  }

  std::string_view text() const { return text_; }

  void replace(TextRange range, std::string_view replacement) {
    result_ += text_.substr(copied_, range.begin - copied_);
    if (edits_ != nullptr) {
      edits_->push_back({range, {result_.size(), result_.size() + replacement.size()}});
    }
    result_ += replacement;
    copied_ = range.end;
    if (result_.size() > max_size_) {
      fail_input("the tokenizer's normalizer grows a text beyond the limit of {} times its length",
                 kMaxGrowth);
    }
  }

  std::string finish() { return std::move(result_ += text_.substr(copied_)); }

 private:
  std::string_view text_;
  std::size_t max_size_;
  std::vector<TextEdit>* edits_;
  std::string result_;
  std::size_t copied_ = 0;
};

using Codes = std::vector<utf8proc_int32_t>;

// utf8proc_map would do, but it orders combining marks in quadratic time.
void decompose(std::string_view text, bool compatibility, Codes& codes) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  std::array<utf8proc_int32_t, 32> parts{};  // The longest decomposition, U+FDFA's, has 18.
  codes.clear();
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, size] = utf8::character_at(text, at);
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(),
                                               parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    at += size;
  }
  const auto order = [](auto code) { return utf8proc_get_property(code)->combining_class; };
  for (auto begin = codes.begin(); begin != codes.end();) {
    const auto end = std::find_if(begin, codes.end(), [&](auto code) { return order(code) == 0; });
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, order);
    begin = end == codes.end() ? end : end + 1;
  }
}

void to_form(const UnicodeForm& form, std::string_view text, Codes& codes, std::string& result) {
  // utf8proc 2.8 swallows this vowel after a syllable, so composition starts afresh at it.
  constexpr utf8proc_int32_t kJungseongOYae = 0x11A7;
  constexpr auto kCompose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  decompose(text, form.compatibility, codes);
  result.clear();
  for (auto begin = codes.begin(); begin != codes.end();) {
    const auto end = std::find(begin + 1, codes.end(), kJungseongOYae);
    const auto count =
        form.compose ? utf8proc_normalize_utf32(&*begin, end - begin, kCompose) : end - begin;
    std::for_each_n(begin, count, [&](auto code) { utf8::append(code, result); });
    begin = end;
  }
}

// ASCII never changes or joins what precedes it. So each other run is normalized by itself, with
// the letter before it.
void run_step(const UnicodeForm& form, Rewriter& rewriter, RegexScratch& /*scratch*/) {
  const std::string_view text = rewriter.text();
  const auto is_ascii = [&](std::size_t at) { return static_cast<std::uint8_t>(text[at]) < 0x80; };
  Codes codes;
  std::string normal;
  for (std::size_t end = 0; end < text.size(); ++end) {
    if (is_ascii(end)) continue;
    const std::size_t begin = end > 0 ? end - 1 : 0;
    while (end < text.size() && !is_ascii(end)) ++end;
    const std::string_view run = text.substr(begin, end - begin);
    to_form(form, run, codes, normal);
    if (normal == run) continue;
    const std::size_t kept = is_ascii(begin) && normal[0] == run[0] ? 1 : 0;
    rewriter.replace({begin + kept, end}, std::string_view(normal).substr(kept));
  }
}

void run_step(const Prepend& step, Rewriter& rewriter, RegexScratch& /*scratch*/) {
  if (!rewriter.text().empty()) rewriter.replace({0, 0}, step.text);
}

void run_step(const Replace& step, Rewriter& rewriter, RegexScratch& scratch) {
  step.pattern.for_each_match(rewriter.text(), scratch,
                              [&](TextRange match) { rewriter.replace(match, step.text); });
}

// The bytes from which a step made byte `at`.
TextRange origin(const std::vector<TextEdit>& edits, std::size_t at) {
  const auto later = std::partition_point(
      edits.begin(), edits.end(), [&](const TextEdit& edit) { return edit.after.begin <= at; });
  if (later == edits.begin()) return {at, at + 1};
  const TextEdit& edit = *(later - 1);
  if (at < edit.after.end) return edit.before;
  const std::size_t place = edit.before.end + (at - edit.after.end);
  return {place, place + 1};
}

}  // namespace

std::string normalize(std::span<const NormalizerStep> steps, std::string_view text,
                      RegexScratch& scratch, EditHistory* history) {
  std::string result(text);
  for (const NormalizerStep& step : steps) {
    Rewriter rewriter(result, kMaxGrowth * text.size() + kGrowthAllowance,
                      history != nullptr ? &history->emplace_back() : nullptr);
    std::visit([&](const auto& kind) { run_step(kind, rewriter, scratch); }, step);
    result = rewriter.finish();
  }
  return result;
}

TextRange original_range(const EditHistory& history, TextRange range) {
  for (auto edits = history.rbegin(); edits != history.rend(); ++edits) {
    const std::size_t begin = origin(*edits, range.begin).begin;
    range = {begin, range.begin == range.end ? begin : origin(*edits, range.end - 1).end};
  }
  return range;
}

}  // namespace graft
