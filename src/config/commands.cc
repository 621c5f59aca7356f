#include "config/commands.h"

namespace graft::config {
namespace {

template <class Listener>
void add_network(Schema& schema, Listener& o) {
  schema.section("Network");
  schema.add("--host HOST", o.host, "The address to listen on");
  schema.add("--port N", o.port, "The port; 0 takes any free one");
  schema.add("--no-auth", o.no_auth, "Listen beyond loopback without a key");
  schema.add("--allowed-host NAME", names(o.allowed_hosts), "A name to answer to without a key");
  add_fabric(schema, o.fabric);
}

}  // namespace

void PlanCommand::declare(Schema& schema) {
  schema.add("--ranks-per-node N", cluster.ranks_per_node, "Ranks on each machine")
      .by_default("all");
  schema.add("--device-memory SIZE", size(cluster.device_memory), "Each rank's memory")
      .by_default("its part of what this machine has free");
  schema.add("--json", json, "Print one JSON object");
  TrainCommand::declare(schema);
  // So that a command or a config file for `train` can be planned as it is.
  for (const char* name : {"data", "output", "profile"}) {
    schema.find(name)->is_required = false;
    schema.find(name)->help = "Not used by a plan";
  }
}

void EngineCommand::declare_model(Schema& schema) {
  add_model(schema, model, model_options);
  schema.add("--adapter DIR", adapter, "A PEFT folder or a GGUF adapter to apply");
}

void EngineCommand::declare_engine(Schema& schema) {
  add_chat_options(schema, engine.chat);
  add_runtime_options(schema, engine.runtime);
}

void EvalCommand::declare(Schema& schema) {
  declare_model(schema);
  add_data_paths(schema, options.data).required();
  schema.add("--logprobs FILE", logprobs, "Write each trained token's log-probability");
  schema.add("--json", json, "Print one JSON object");
  add_eval_options(schema, options);
  declare_engine(schema);
}

void ChatCommand::declare(Schema& schema) {
  declare_model(schema);
  add_sampling_options(schema, sampling);
  declare_engine(schema);
}

void GenerateCommand::declare(Schema& schema) {
  declare_model(schema);
  schema.add("PROMPT", prompt,
             "The user's message or, with --raw, text to continue; - reads it in");
  add_data_paths(schema, data, "--input DATA").help = "Answer each row of this data instead";
  schema.add("--json", json, "Print a line of JSON for each answer or row");
  add_logprobs(schema, sampling);
  add_sampling_options(schema, sampling);
  add_row_options(schema, data);
  declare_engine(schema);
}

void ExportCommand::declare(Schema& schema) {
  declare_model(schema);
  add_export_options(schema, options);
  schema.add("--json", json, "Print one JSON object");
  add_threads(schema, options.threads);
  add_chat_options(schema, options.chat);
}

void DataCommand::declare(Schema& schema) {
  schema.add("MODEL", model, "A model or a result, for its tokenizer and template").required();
  add_data_paths(schema, data).required();
  schema.add("--adapter DIR", adapter, "Read rows as they would be read for this adapter");
  schema.add("--rows N", rows, "How many rows to show").by_default("3; all with --json");
  schema.add("--json", json, "Print each sequence's input_ids and labels as a line of JSON");
  add_threads(schema, engine.runtime.threads);
  add_max_length(schema, data);
  add_row_options(schema, data);
  add_chat_options(schema, engine.chat);
}

void ServeCommand::declare(Schema& schema) {
  ServerOptions& o = options;
  const auto pin = [&o](std::string_view text) {
    const std::size_t sign = text.find('=');
    if (sign == 0 || sign >= text.size() || sign + 1 == text.size()) refuse_value(text, "NAME=DIR");
    o.adapters.push_back({std::string(text.substr(0, sign)), text.substr(sign + 1)});
  };
  add_model(schema, model, model_options);
  schema.add("--served-model-name NAME", o.model_name, "The model's name in requests")
      .by_default("MODEL");
  schema.section("Adapters");
  schema.add("--adapter NAME=DIR", Field{.set = pin, .is_repeatable = true},
             "An adapter to keep loaded");
  schema.add("--adapter-dir DIR", o.adapter_dir, "A folder of adapters, each loaded on first use");
  schema.add("--peer HOST:PORT", names(o.peers), "A store to ask for other names");
  schema.add("--state-dir DIR", o.state_dir, "Where published adapters are kept")
      .by_default("in ~/.local/state/graft");
  schema.add("--max-loras N", o.max_loras, "The max adapters loaded on demand");
  schema.add("--max-lora-rank N", o.slots.max_rank, "The max rank of an adapter");
  schema.add("--lora-targets NAME,...", o.slots.targets, "What an adapter may target");
  add_network(schema, o);
  schema.add("--api-key KEY", o.api_key, "The clients' key").by_default("GRAFT_API_KEY");
  schema.add("--client-timeout SECONDS", o.client_timeout, "How long a client may stall");
  schema.add("--peer-timeout SECONDS", o.peer_timeout, "How long a store or a trainer may stall");
  schema.section("Limits");
  schema.add("--max-model-len N", o.max_model_len, "The max tokens of a prompt and its answer")
      .by_default("the model's");
  schema.add("--max-num-seqs N", o.max_num_seqs, "The max sequences in a batch");
  schema.add("--max-queue N", o.max_queue, "The max sequences that wait");
  schema
      .add("--memory-limit SIZE", size(o.memory_limit),
           "Memory for the weights, adapters and KV cache")
      .by_default("what is free");
  add_chat_options(schema, o.chat);
  add_runtime_options(schema, o.runtime);
}

void StoreCommand::declare(Schema& schema) {
  schema.add("DIR", options.folder, "A folder of adapter folders").required();
  schema.add("--memory-limit SIZE", size(options.memory_limit), "Memory for adapters, such as 8GB")
      .by_default("half of what is free");
  add_network(schema, options);
}

}  // namespace graft::config
