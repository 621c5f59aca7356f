#pragma once

#include <fmt/core.h>

#include <string>
#include <utility>

#include "graft/error.h"

namespace graft {

/// How a front end writes an option for its users. `value` may be empty.
using OptionSpelling = std::string (*)(std::string_view name, std::string_view value);

/// For the whole process, before its first call. The default is the command's: "--rank 8".
void set_option_spelling(OptionSpelling spelling);

/// An option of the schema, by its name such as "max-length", as the front end writes it.
std::string option(std::string_view name, std::string_view value = {});

/// Replaces each `@name` and `@name=value` in a message's format by that option.
std::string spell_options(std::string_view format);

/// Text for users. Options are spelled before the arguments go in, so users' own text stays text.
template <class... Args>
std::string format_message(fmt::format_string<Args...> format, Args&&... args) {
  const fmt::string_view text = format;
  return fmt::vformat(spell_options({text.data(), text.size()}), fmt::make_format_args(args...));
}

/// Throws InputError: the user can mend this (exit status 2).
template <class... Args>
[[noreturn]] void fail_input(fmt::format_string<Args...> format, Args&&... args) {
  throw InputError(format_message(format, std::forward<Args>(args)...));
}

/// Throws Error: the machine or the run failed (exit status 1).
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(format_message(format, std::forward<Args>(args)...));
}

/// Guards an invariant of our own code, in release builds too.
inline void ensure(bool holds, const char* invariant) {
  if (!holds) throw Error(std::string("internal error: expected ") + invariant);
}

}  // namespace graft
