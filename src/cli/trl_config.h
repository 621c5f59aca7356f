#pragma once

#include <span>

#include "base/function_ref.h"
#include "cli/config_file.h"

namespace graft::cli {

/// Whether the entries are those of a file for `trl sft`, and not our own flags.
bool is_trl_config(std::span<const ConfigEntry> entries);

/// The same run as entries of our own, with TRL's defaults for what the file leaves out. Throws one
/// InputError that names each key that cannot be followed. `typed` says whether the command line
/// has a flag.
std::vector<ConfigEntry> from_trl_config(std::span<const ConfigEntry> entries,
                                         const std::string& path,
                                         FunctionRef<bool(std::string_view)> typed,
                                         Reporter& reporter);

}  // namespace graft::cli
