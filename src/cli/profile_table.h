#pragma once

#include <span>
#include <string>

#include "graft/train_options.h"

namespace graft::cli {

/// What `--profile` prints.
std::string profile_table(std::span<const OperationTime> times);

}  // namespace graft::cli
