#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

#include "formats/http.h"
#include "graft/reporter.h"
#include "platform/file.h"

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
  /// HF_HUB_DISABLE_IMPLICIT_TOKEN keeps any token from being sent.
  bool withholds_token = false;
  /// Failures in a row that end a request. The pause between them doubles each time.
  int attempts = 6;
  /// A larger file comes in ranges, since the hub's storage refuses to send over 50 GB at once.
  std::uint64_t max_request_bytes = 10'000'000'000;
  /// Passes the time between attempts. By default the thread sleeps.
  std::function<void(std::chrono::milliseconds)> sleep;

  /// Reads the variables that huggingface_hub reads.
  static HubSettings from_environment();
};

/// The local folder or GGUF file of `name`: a path as it is, or a hub name's place in the standard
/// hub cache, downloaded if need be. A GGUF file comes whole, whatever `files` says.
Path locate_model(const std::string& name, ModelFiles files, Reporter& reporter);

/// The snapshot of the main branch of `org/name`, or for `org/name:file.gguf` that file in it.
Path fetch_model(const std::string& name, ModelFiles files, const HubSettings& settings,
                 Reporter& reporter);

}  // namespace graft
