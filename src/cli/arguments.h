#pragma once

#include <deque>
#include <string>
#include <vector>

#include "cli/flags.h"

namespace graft::cli {

/// A command line, sorted by flag.
struct Arguments {
  bool help = false;
  /// For each row of the table, the text of each time that it was given.
  std::vector<std::vector<std::string>> values;
  /// What matches no row.
  std::vector<std::string> others;
};

/// Throws InputError for a flag that lacks its value.
Arguments sort_arguments(const std::deque<Flag>& flags, const std::vector<std::string>& words);

}  // namespace graft::cli
