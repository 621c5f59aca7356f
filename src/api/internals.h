#pragma once

#include <optional>

#include "adapters/adapter.h"
#include "api/base_model.h"
#include "chat/usage/usage.h"
#include "comm/world.h"
#include "graft/model.h"
#include "graft/parallel.h"

namespace graft {

struct Model::State {
  State(const std::string& given, const ModelOptions& options, Reporter& reporter);

  /// As the user gave it, and what it stands for.
  std::string given_name;
  ModelPlace place;
  /// `place`'s.
  std::string name;
  ModelWeights model_weights;
  /// That of the adapter that it is named by.
  std::optional<UsageRecord> named_record;
  Path folder;
  /// Read with the weights, since the folder may hold another result by the time that it is used.
  Usage usage;
  BaseCheck base_check;
};

struct Adapter::State {
  Path folder;
  Model model;
  AdapterData data;
  Usage usage;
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

/// `given`, or else the adapter that the model was named by. Throws InputError if there are both.
std::optional<Adapter> adapter_in_use(const Model& model, const std::optional<Adapter>& given,
                                      Reporter& reporter);

/// The adapter in the order of `model`'s files. Throws InputError if it was opened for another.
AdapterData adapter_for(const Adapter& adapter, const ModelWeights& model);

/// What an adapter that is trained on `model` records of it.
BaseRecord base_record_of(const Model& model, const RuntimeOptions& runtime);

Usage usage_of(const Model& model, const std::optional<Adapter>& adapter, const ChatOptions& chat);

/// A model that is named by an adapter has its weights in the form that the adapter was trained on.
RuntimeOptions runtime_for(const Model& model, RuntimeOptions runtime);

}  // namespace graft
