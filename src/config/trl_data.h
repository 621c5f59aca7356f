#pragma once

#include <string>
#include <vector>

#include "config/config_file.h"

// Where the data of a file for TRL lies. Both throw InputError, with the cause alone, if DATA
// cannot name exactly those rows.
namespace graft::config {

struct TrlData {
  std::vector<std::string> paths;
  /// Of the folders and hub datasets among them. Empty if there are none.
  std::string split;
};

/// As `load_dataset(name, config)[split]` has it. A file counts as the split `train`.
TrlData find_named_data(const std::string& name, const std::string& config,
                        const std::string& split);

/// All the sets in the list of `datasets`. `split` chooses among each one's `data_files`.
TrlData find_listed_data(const ConfigEntry& datasets, const std::string& split);

}  // namespace graft::config
