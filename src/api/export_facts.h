#pragma once

#include "base/json.h"
#include "graft/export.h"

namespace graft {

/// What `graft export --json` and Python say of an export.
inline Json export_facts(const ExportOptions& options, const ExportResult& result) {
  const std::optional<MergeRounding>& rounding = result.rounding;
  return {{"output", options.output.string()},
          {"weight_bytes", result.weight_bytes},
          {"modelfile", result.modelfile.empty() ? Json() : Json(result.modelfile.string())},
          {"change_lost", rounding ? Json(rounding->lost) : Json()},
          {"noise", rounding ? Json(rounding->noise) : Json()}};
}

}  // namespace graft
