#pragma once

#include <string>
#include <vector>

#include "platform/open_file.h"

namespace graft {

/// A program that is sent open files on its standard input, and answers on its standard output. It
/// is killed with this object.
class ChildProcess {
 public:
  /// `words[0]` is looked for on PATH. Throws InputError, with only the cause, if it does not
  /// start.
  explicit ChildProcess(std::vector<const char*> words);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  /// If the process has gone, the next `read` shows it.
  void send_file(int descriptor) const;
  /// Its next bytes, and none once it has ended.
  std::string read() const;
  /// The last line on its standard error.
  std::string last_message() const;

 private:
  FileDescriptor requests_;
  FileDescriptor answers_;
  OpenFile messages_{std::string_view()};
  int process_ = 0;
};

struct JobEnding {
  /// As a shell gives it: 127 if it did not start, and 128 more than a signal that killed it.
  int status = 0;
  /// The stop signals that were passed on, up to 2.
  int stops = 0;
  bool reported_error = false;
};

/// Runs a launcher such as mpirun to its end, and passes on its standard error. It gets the first
/// stop signal as SIGUSR2, and a second as SIGTERM. Call it before there are other threads.
JobEnding run_job(std::vector<const char*> words);

}  // namespace graft
