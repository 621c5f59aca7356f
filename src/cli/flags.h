#pragma once

#include "config/commands.h"

namespace graft::cli {

/// Thrown by Flags::parse for --help.
struct HelpWanted {
  std::string text;
  std::deque<config::Option> options;
};

/// A schema that is set from a command line.
class Flags : public config::Schema {
 public:
  /// `words` begin with the command's name.
  Flags(std::vector<std::string> words, std::string_view summary, Reporter& reporter)
      : words_(std::move(words)), summary_(summary), reporter_(reporter) {}

  /// Throws HelpWanted or InputError.
  void parse();
  template <class Command>
  void parse(Command& command) {
    command.declare(*this);
    parse();
  }

  const std::vector<std::string>& words() const { return words_; }

 private:
  std::string usage();
  void apply_words();

  std::vector<std::string> words_;
  std::string summary_;
  Reporter& reporter_;
};

}  // namespace graft::cli
