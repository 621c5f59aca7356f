#pragma once

#include "adapters/adapter.h"
#include "chat/usage/usage.h"
#include "graft/export.h"

namespace graft {

struct ExportJob {
  /// With the adapter's vocabulary, and as its files have it.
  const ModelWeights& model;
  const ModelWeights& stored_model;
  /// As the user gave it.
  std::string model_name;
  /// Null, with an empty path, if there is none.
  const AdapterData* adapter;
  Path adapter_path;
  const Usage& usage;
  /// Already checked against each other.
  const ExportOptions& options;
  int threads;
  Reporter& reporter;
};

/// As `export_model`.
std::optional<ExportResult> run_export_job(const ExportJob& job);

}  // namespace graft
