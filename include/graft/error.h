#pragma once

#include <stdexcept>

namespace graft {

/// Any failure of the engine. The message names the cause and, where there is one, the way out.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A failure that the caller can mend: a wrong option, or a file that is missing or malformed.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace graft
