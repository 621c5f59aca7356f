#pragma once

#include <string_view>

namespace graft {

/// Receives what the engine has to say while it works. This base class ignores everything.
class Reporter {
 public:
  virtual ~Reporter() = default;

  /// A fact that the user may want to know, such as a choice made for them.
  virtual void notice(std::string_view /*message*/) {}

  /// Something that may make the result other than the user expects.
  virtual void warning(std::string_view /*message*/) {}

  /// How far a long task is. `total` is 0 when it is not known; `detail` is text for a status line.
  /// The last call of a task has `done == total`.
  virtual void progress(std::string_view /*task*/, double /*done*/, double /*total*/,
                        std::string_view /*detail*/) {}
};

}  // namespace graft
