#pragma once

#include <fmt/core.h>

#include <string>
#include <utility>

#include "graft/error.h"

namespace graft {

/// Throws InputError: the user can mend this (exit status 2).
template <class... Args>
[[noreturn]] void fail_input(fmt::format_string<Args...> format, Args&&... args) {
  throw InputError(fmt::format(format, std::forward<Args>(args)...));
}

/// Throws Error: the machine or the run failed (exit status 1).
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// Guards an invariant of our own code, in release builds too.
inline void ensure(bool holds, const char* invariant) {
  if (!holds) throw Error(std::string("internal error: expected ") + invariant);
}

}  // namespace graft
