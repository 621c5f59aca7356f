#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "graft/reporter.h"

namespace graft {

struct ModelOptions {
  /// Accept adapters that were trained on another model of the same shape.
  bool allow_other_base = false;
};

/// A model's weights, opened in place and never changed. Copies share them.
class Model {
 public:
  /// `name` is a Hugging Face folder or a GGUF file. `org/name` and `org/name:file.gguf` are on the
  /// hub, and are downloaded if need be. An adapter's name opens its base, with the adapter applied
  /// wherever the model is used.
  static Model open(const std::string& name, Reporter& reporter, const ModelOptions& options = {});

  /// Its folder, or its GGUF file.
  const std::filesystem::path& path() const;
  /// The folder that holds its files.
  const std::filesystem::path& folder() const;

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<const State> state_;
};

/// A PEFT folder or a GGUF adapter, checked against the model that it was opened for. Copies share
/// it.
class Adapter {
 public:
  static Adapter open(const std::filesystem::path& folder, const Model& model, Reporter& reporter);

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace graft
