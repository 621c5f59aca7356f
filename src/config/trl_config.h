#pragma once

#include "config/config_file.h"

namespace graft::config {

/// Whether the entries are those of a file for `trl sft`, and not our own flags.
bool is_trl_config(std::span<const ConfigEntry> entries);

/// The same run as entries of our own, with TRL's defaults for what the file leaves out. Throws one
/// InputError that names each key that cannot be followed.
std::vector<ConfigEntry> from_trl_config(std::span<const ConfigEntry> entries,
                                         const std::string& path, Schema& typed,
                                         Reporter& reporter);

/// Our flag, without its dashes, for one that TRL's users would type. Empty if there is none.
std::string own_name_of(std::string_view name);

}  // namespace graft::config
