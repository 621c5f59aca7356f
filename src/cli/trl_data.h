#pragma once

#include <string>

#include "base/file.h"
#include "cli/config_file.h"

// Where the data of a file for TRL lies. Both throw InputError, with the cause alone, unless the
// split is exactly what one DATA names.
namespace graft::cli {

/// As `load_dataset` or `save_to_disk` would have it in the folder of `dataset_name`.
Path find_split(const Path& folder, const std::string& split);

/// In the list of `datasets`.
std::string find_listed_split(const ConfigEntry& datasets, const std::string& split);

}  // namespace graft::cli
