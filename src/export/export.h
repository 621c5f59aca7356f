#pragma once

#include "graft/export.h"
#include "lora/adapter.h"
#include "usage/usage.h"

namespace graft {

struct ExportJob {
  /// With the adapter's vocabulary, and as its files have it.
  const Checkpoint& model;
  const Checkpoint& stored_model;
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
