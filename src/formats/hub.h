#pragma once

#include <string>

#include "base/file.h"
#include "graft/reporter.h"

namespace graft {

enum class ModelFiles {
  All,
  /// Configs, tokenizer and templates.
  WithoutWeights,
};

/// The local folder of `name`: a path as it is, or for `org/name` a snapshot in the standard hub
/// cache, downloaded if need be.
Path locate_model(const std::string& name, ModelFiles files, Reporter& reporter);

}  // namespace graft
