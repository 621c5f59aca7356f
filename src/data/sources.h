#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graft/options.h"
#include "graft/reporter.h"

// From what DATA names to the files that are read.
namespace graft {

struct DataFile {
  /// "-" for standard input.
  std::string path;
  /// What messages call it.
  std::string name;
  /// It was found in a folder, and not named.
  bool in_folder = false;
  /// 0 if that is not known.
  std::int64_t bytes = 0;
  /// Data in memory, which has no path.
  const std::string* contents = nullptr;

  /// What messages count in it.
  std::string_view unit() const { return contents != nullptr ? "row" : "line"; }
};

struct DataSources {
  /// What messages call them all.
  std::string name;
  std::vector<DataFile> files;
};

/// Expands folders and patterns, downloads hub datasets, and says what it leaves out. Gives at
/// least one file, or throws InputError.
DataSources find_data_files(const DataOptions& options, Reporter& reporter);

/// Each file, folder, pattern or hub dataset that is named. Data in memory is none of these.
std::vector<std::string> data_paths(const DataOptions& options);
/// The same with the name of data in memory, for messages and records.
std::vector<std::string> data_names(const DataOptions& options);

/// "a.csv", "a.csv and 2 more", "standard input".
std::string data_name(std::span<const std::string> paths);

/// Whether it is spelled `hf:...`, and is no local path.
bool is_hub_data(const std::string& path);
/// Whether `--split` applies to it: a folder or a hub dataset.
bool can_have_splits(const std::string& path);

/// As `--split-by` spells it.
std::string_view split_by_name(SplitBy unit);

}  // namespace graft
