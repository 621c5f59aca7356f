#pragma once

#include "config/training.h"
#include "graft/plan.h"
#include "graft/server.h"
#include "graft/store.h"
#include "platform/process.h"

// What each command is given. `declare` binds a schema to the members.
namespace graft::config {

struct PlanCommand : TrainCommand {
  Cluster cluster;
  bool json = false;
  void declare(Schema& schema);
};

/// A model with its adapter, and how it runs.
struct EngineCommand {
  std::string model;
  ModelOptions model_options;
  Path adapter;
  EngineOptions engine;
  bool json = false;
  void declare_model(Schema& schema);
  void declare_engine(Schema& schema);
};

struct EvalCommand : EngineCommand {
  EvalOptions options;
  Path logprobs;
  void declare(Schema& schema);
};

struct ChatCommand : EngineCommand {
  SamplingOptions sampling;
  void declare(Schema& schema);
};

struct GenerateCommand : ChatCommand {
  std::optional<std::string> prompt;
  DataOptions data;
  void declare(Schema& schema);
};

struct ExportCommand : EngineCommand {
  ExportOptions options;
  void declare(Schema& schema);
};

struct DataCommand : EngineCommand {
  DataOptions data;
  std::optional<std::uint64_t> rows;
  void declare(Schema& schema);
};

struct ServeCommand {
  std::string model;
  ModelOptions model_options;
  ServerOptions options{.api_key = environment("GRAFT_API_KEY"),
                        .admin_key = environment("GRAFT_ADMIN_KEY")};
  void declare(Schema& schema);
};

struct StoreCommand {
  StoreOptions options{.key = admin_key()};
  void declare(Schema& schema);
};

}  // namespace graft::config
