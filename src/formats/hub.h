#pragma once

#include <chrono>
#include <string>

#include "base/file.h"
#include "formats/http.h"
#include "graft/reporter.h"

namespace graft {

enum class ModelFiles {
  All,
  /// Configs, tokenizer and templates.
  WithoutWeights,
};

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  Path cache;
  bool offline = false;
  HttpOptions http;
  /// Failures in a row that end a request. The pause between them doubles each time.
  int attempts = 6;
  std::chrono::milliseconds first_pause{500};

  /// Reads the variables that huggingface_hub reads.
  static HubSettings from_environment();
};

/// The local folder of `name`: a path as it is, or for `org/name` a snapshot in the standard hub
/// cache, downloaded if need be.
Path locate_model(const std::string& name, ModelFiles files, Reporter& reporter);

/// The snapshot of the main branch of `repository`, which is spelled `org/name`.
Path fetch_snapshot(const std::string& repository, ModelFiles files, const HubSettings& settings,
                    Reporter& reporter);

}  // namespace graft
