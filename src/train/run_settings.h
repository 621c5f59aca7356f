#pragma once

#include "base/json.h"

namespace graft {

/// A run's options by name, sorted by the schema's resume rules.
struct RunSettings {
  /// These decide the result, and so cannot change when the run resumes.
  Json fixed;
  /// Those, and the others that must be the same on all ranks.
  Json shared;
  /// These name the run's files and say how to read them. Only those that are set.
  Json inputs;
};

}  // namespace graft
