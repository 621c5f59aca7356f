#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "graft/reporter.h"

namespace graft {

/// A checkpoint, opened in place and never changed. Copies share it.
class Model {
 public:
  /// `name` is a Hugging Face folder, or `org/name` on the hub, which is downloaded if need be.
  static Model open(const std::string& name, Reporter& reporter);

  /// The folder that holds its files.
  const std::filesystem::path& folder() const;

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<const State> state_;
};

/// A PEFT adapter, checked against the model that it was opened for. Copies share it.
class Adapter {
 public:
  static Adapter open(const std::filesystem::path& folder, const Model& model, Reporter& reporter);

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace graft
