#pragma once

#include "comm/world.h"
#include "graft/model.h"
#include "graft/parallel.h"
#include "lora/adapter.h"

namespace graft {

struct Model::State {
  /// As the user gave it.
  std::string name;
  Checkpoint checkpoint;
  Path folder;
};

struct Adapter::State {
  Path folder;
  Model model;
  AdapterData data;
};

struct Job::State {
  World world;
};

/// The way into the public handles, for the API's own files.
struct Internals {
  static const auto& of(const Model& model) { return *model.state_; }
  static const auto& of(const Adapter& adapter) { return *adapter.state_; }
  static World& of(const Job& job) { return job.state_->world; }
};

}  // namespace graft
