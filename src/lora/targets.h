#pragma once

#include <set>
#include <span>
#include <string>

#include "families/module.h"

namespace graft {

/// The modules that `--targets` names. Throws InputError for a target that names none.
std::set<ModuleId> find_targets(std::span<const ModuleSpec> modules,
                                std::span<const std::string> targets);

}  // namespace graft
