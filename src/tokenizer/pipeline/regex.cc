#include "tokenizer/pipeline/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <new>
#include <string>

#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kMaxPatternBytes = 16384;
// Real patterns take a few steps for each byte of a long run, so the limit grows with the text.
constexpr std::size_t kBaseSteps = 1'000'000;
constexpr std::size_t kStepsPerByte = 64;
constexpr std::size_t kMaxStackBytes = std::size_t{256} << 20;

template <auto release>
struct Release {
  void operator()(auto* pointer) const { release(pointer); }
};
template <class T, auto release>
using Owned = std::unique_ptr<T, Release<release>>;

template <class T>
T* allocated(T* pointer) {
  if (pointer == nullptr) throw std::bad_alloc();
  return pointer;
}

std::string error_text(int code) {
  std::array<char, 256> text{};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(text.data()), text.size());
  return text.data();
}

bool is_punctuation(char byte) { return std::ispunct(static_cast<unsigned char>(byte)) != 0; }

bool is_one_of(std::string_view set, char byte) { return set.find(byte) != std::string_view::npos; }

// Rewrites a pattern for PCRE2. Only what is known to mean the same in both engines gets through.
class Translator {
 public:
  explicit Translator(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  std::string run() {
    while (!rest_.empty()) {
      if (rest_[0] == '\\') {
        escape();
      } else if (in_class_) {
        class_member();
      } else {
        outside_class();
      }
    }
    return result_;
  }

 private:
  void escape() {
    // Unicode's White_Space. PCRE2's own \s also takes U+180E.
    constexpr std::string_view kSpace =
        R"(\t-\r\x20\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000})";
    const char letter = at(1);
    if (letter == 's') {
      put(2, in_class_ ? std::string(kSpace) : fmt::format("[{}]", kSpace));
    } else if (letter == 'S' && !in_class_) {
      put(2, fmt::format("[^{}]", kSpace));
    } else if (letter == 'u') {
      put(6, fmt::format("\\x{{{}}}", rest_.substr(2, 4)));
    } else if (letter == 'p' || letter == 'P') {
      // General categories only: to PCRE2 a script's name means its extensions too.
      const std::size_t size = rest_.find('}') + 1;
      if (at(2) != '{' || size < 5 || size > 6 || !is_one_of("CLMNPSZ", at(3))) refuse(size);
      copy(size);
    } else if (is_one_of("dDfnrtxAz ", letter) || is_punctuation(letter)) {
      copy(2);
    } else {
      refuse(2);
    }
  }

  void class_member() {
    if (rest_[0] == '[' || rest_.starts_with("&&")) refuse(2);
    in_class_ = rest_[0] != ']';
    copy(1);
  }

  void outside_class() {
    if (rest_[0] == '[') {
      in_class_ = true;
      copy(at(1) == '^' ? 2 : 1);
      if (at(0) == ']') copy(1);
    } else if (rest_.starts_with("(?")) {
      for (const std::string_view group : {":", "i:", "=", "!", "<=", "<!", ">"}) {
        if (rest_.substr(2).starts_with(group)) return copy(2 + group.size());
      }
      refuse(3);
    } else if (rest_.starts_with("(*") || rest_.starts_with("{,") || rest_.starts_with("}+") ||
               rest_.starts_with("}?")) {
      refuse(2);
    } else {
      copy(1);
    }
  }

  char at(std::size_t place) const { return place < rest_.size() ? rest_[place] : '\0'; }

  void copy(std::size_t size) { put(size, rest_.substr(0, size)); }

  void put(std::size_t consumed, std::string_view text) {
    result_ += text;
    rest_.remove_prefix(std::min(consumed, rest_.size()));
  }

  [[noreturn]] void refuse(std::size_t size) const {
    size = std::max<std::size_t>(size, 2);
    while (utf8::is_continuation(at(size))) ++size;
    fail_input("'{}' in the regular expression '{}' is not supported", rest_.substr(0, size),
               pattern_);
  }

  std::string_view pattern_;
  std::string_view rest_;
  std::string result_;
  bool in_class_ = false;
};

}  // namespace

struct RegexScratch::State {
  Owned<pcre2_match_data, pcre2_match_data_free> match{
      allocated(pcre2_match_data_create(1, nullptr))};
  Owned<pcre2_match_context, pcre2_match_context_free> context{
      allocated(pcre2_match_context_create(nullptr))};
  /// Mapped only once the 32 kB that PCRE2 takes from the thread's stack have run out.
  Owned<pcre2_jit_stack, pcre2_jit_stack_free> stack;
};

RegexScratch::RegexScratch() : state_(std::make_unique<State>()) {
  pcre2_set_heap_limit(state_->context.get(), kMaxStackBytes >> 10);
}

RegexScratch::~RegexScratch() = default;

struct Regex::Program {
  std::string pattern;
  Owned<pcre2_code, pcre2_code_free> code;
  bool is_native = false;
};

Regex::Regex(std::string_view pattern) {
  if (pattern.size() > kMaxPatternBytes) {
    fail_input("a pattern is longer than the limit of {} bytes", kMaxPatternBytes);
  }
  const std::string translated = "(*LF)" + Translator(pattern).run();
  auto program = std::make_shared<Program>();
  program->pattern = pattern;
  int error = 0;
  PCRE2_SIZE offset = 0;
  program->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()),
                                    translated.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE,
                                    &error, &offset, nullptr));
  if (!program->code) {
    fail_input("the regular expression '{}' is malformed: {}", pattern, error_text(error));
  }
  // Where the system forbids generated code, PCRE2 interprets the pattern.
  program->is_native = pcre2_jit_compile(program->code.get(), PCRE2_JIT_COMPLETE) == 0;
  program_ = std::move(program);
}

Regex Regex::literal(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (is_punctuation(byte)) pattern += '\\';
    pattern += byte;
  }
  return Regex(pattern);
}

std::optional<TextRange> Regex::find(std::string_view text, std::size_t from,
                                     RegexScratch& scratch) const {
  RegexScratch::State& state = *scratch.state_;
  const std::size_t steps = kBaseSteps + kStepsPerByte * (text.size() - from);
  pcre2_set_match_limit(state.context.get(), std::min<std::size_t>(steps, INT32_MAX));
  const auto search = [&] {
    return (program_->is_native ? pcre2_jit_match : pcre2_match)(
        program_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
        PCRE2_NO_UTF_CHECK, state.match.get(), state.context.get());
  };
  int status = search();
  if (status == PCRE2_ERROR_JIT_STACKLIMIT && !state.stack) {
    state.stack.reset(allocated(pcre2_jit_stack_create(1 << 20, kMaxStackBytes, nullptr)));
    pcre2_jit_stack_assign(state.context.get(), nullptr, state.stack.get());
    status = search();
  }
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) {
    fail_input("the tokenizer's regular expression '{}' gave up on a text of {} bytes: {}",
               program_->pattern, text.size(), error_text(status));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(state.match.get());
  return TextRange{bounds[0], bounds[1]};
}

}  // namespace graft
