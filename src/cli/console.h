#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "graft/error.h"
#include "graft/reporter.h"

namespace graft::cli {

/// `text` with its control characters, other than line feeds and tabs, and any bytes that are not
/// UTF-8 spelled as escapes.
std::string harmless(std::string_view text);

/// Whoever read the results has gone, as `head` does, and needs no message.
class OutputClosed : public Error {
 public:
  using Error::Error;
};

/// The program's two streams: results go to standard output, all else to standard error. On a
/// terminal, progress is a bar on the last line; elsewhere it is a plain line now and then.
class Console final : public Reporter {
 public:
  Console();

  /// Writes a result as it is, at once. Throws Error if it cannot be written.
  void print(std::string_view text);

  /// The same for a result that holds text from a file or a model: a terminal is shown its control
  /// characters, and does not obey them.
  void print_text(std::string_view text);

  bool output_is_terminal() const { return output_is_terminal_; }

  void notice(std::string_view message) override;
  void warning(std::string_view message) override;
  void error(std::string_view message);
  void progress(std::string_view task, double done, double total, std::string_view detail) override;

  /// Shows `task` from its next step on. Other tasks are shown once they have taken a while.
  void follow(std::string_view task, double done);

  /// Asks for a line of input.
  void prompt(std::string_view text);

 private:
  using Clock = std::chrono::steady_clock;

  struct Task {
    Clock::time_point start;
    double done_at_start = 0;
    Clock::time_point next_showing;
    bool shown = false;
  };

  void say(std::string_view prefix, std::string_view message);
  void clear_bar();

  const bool output_is_terminal_;
  const bool draws_bar_;
  std::mutex mutex_;
  std::map<std::string, Task> tasks_;
  bool bar_on_screen_ = false;
  /// A result is being streamed to the terminal, and its line has not ended.
  bool inside_line_ = false;
};

}  // namespace graft::cli
