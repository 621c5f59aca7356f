#pragma once

#include <set>
#include <span>
#include <string>

#include "families/module.h"

namespace graft {

/// The modules that `--targets` names. Throws InputError for a target that names none.
std::set<ModuleId> find_targets(std::span<const ModuleSpec> modules,
                                std::span<const std::string> targets);

/// The same for `--lora-targets`, which also reaches layers that Graft applies but cannot train.
std::set<ModuleId> find_slot_targets(std::span<const ModuleSpec> modules,
                                     std::span<const std::string> targets);

}  // namespace graft
