#include "adapters/name_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>
#include <utility>

#include "platform/error.h"

namespace graft {
namespace {

// Generated patterns with several `.*` take some ten thousand steps to reject a name.
constexpr std::uint32_t kMaxSteps = 1'000'000;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string error_text(int code) {
  std::array<char, 256> text{};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(text.data()), text.size());
  return text.data();
}

}  // namespace

struct NamePattern::Program {
  Owned<pcre2_code> code{nullptr, pcre2_code_free};
  Owned<pcre2_match_context> limits{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

NamePattern::NamePattern(std::string_view pattern, std::string source)
    : source_(fmt::format("{}: the regular expression '{:.200}'", std::move(source), pattern)) {
  // Both compile in PCRE2, but mean something else than in Python.
  for (const char* part : {"{,", "[:"}) {
    if (pattern.find(part) != std::string_view::npos) {
      fail_input("{} has '{}', which is not supported; spell it another way", source_, part);
    }
  }
  auto program = std::make_shared<Program>();
  if (!program->limits) throw std::bad_alloc();
  pcre2_set_match_limit(program->limits.get(), kMaxSteps);
  int error = 0;
  PCRE2_SIZE offset = 0;
  program->code.reset(pcre2_compile(units(pattern), pattern.size(),
                                    PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &offset, nullptr));
  if (!program->code) fail_input("{} is malformed: {}", source_, error_text(error));
  program_ = std::move(program);
}

bool NamePattern::matches(std::string_view name) const {
  const Owned<pcre2_match_data> data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!data) throw std::bad_alloc();
  const int result = pcre2_match(program_->code.get(), units(name), name.size(), 0, 0, data.get(),
                                 program_->limits.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
    fail_input("{} fails on '{:.200}' ({}); list the modules instead", source_, name,
               error_text(result));
  }
  return result >= 0;
}

}  // namespace graft
