#include <optional>

#include "base/units.h"
#include "cli/command.h"
#include "cli/common_flags.h"
#include "graft/server.h"
#include "platform/error.h"
#include "platform/signals.h"

namespace graft::cli {
namespace {

NamedAdapter read_named_adapter(std::string_view text) {
  const std::size_t sign = text.find('=');
  if (sign == 0 || sign == std::string_view::npos || sign + 1 == text.size()) {
    refuse_value(text, "NAME=DIR");
  }
  return {std::string(text.substr(0, sign)), text.substr(sign + 1)};
}

void add_adapter_flags(Flags& flags, ServerOptions& options) {
  flags.section("Adapters");
  const auto pin = [&](std::string_view text) {
    options.adapters.push_back(read_named_adapter(text));
  };
  flags.add_action("--adapter NAME=DIR", pin, "An adapter to keep loaded; may be repeated")
      .repeatable();
  flags.add("--adapter-dir DIR", options.adapter_dir,
            "A folder of adapters, each loaded on first use");
  add_list_flag(flags, "--peer HOST:PORT", options.peers,
                "A `graft store` to ask for other names; may be repeated");
  flags.add("--state-dir DIR", options.state_dir,
            "Where published adapters are kept (in ~/.local/state/graft)");
  flags.add("--max-loras N", options.max_loras, "How many of those are loaded at once (8)");
  flags.add("--max-lora-rank N", options.slots.max_rank, "The highest rank (64)");
  flags.add("--lora-targets NAMES", options.slots.targets, "What those may target (all-linear)");
}

void add_network_flags(Flags& flags, ServerOptions& options) {
  flags.section("Network");
  flags.add("--host HOST", options.host, "The address to listen on (127.0.0.1)");
  flags.add("--port N", options.port, "0 takes any free one (8000)");
  flags.add("--api-key KEY", options.api_key, "The clients' key (GRAFT_API_KEY)");
  flags.add("--no-auth", options.no_auth, "Listen beyond loopback without a key");
  add_list_flag(flags, "--allowed-host NAME", options.allowed_hosts,
                "A name to answer to without a key; may be repeated");
  flags.add("--client-timeout SECONDS", options.client_timeout, "How long a client may stall (30)");
  flags.add("--peer-timeout SECONDS", options.peer_timeout,
            "How long a store or trainer may stall (5)");
  add_fabric_flag(flags, options.fabric);
}

void add_limit_flags(Flags& flags, ServerOptions& options) {
  flags.section("Limits");
  flags.add("--max-model-len N", options.max_model_len,
            "Most tokens of a prompt and its answer (the model's)");
  flags.add("--max-num-seqs N", options.max_num_seqs, "Most sequences in a batch (64)");
  flags.add("--max-queue N", options.max_queue, "Most sequences that wait (512)");
  flags.add_action(
      "--memory-limit SIZE",
      [&](std::string_view text) {
        options.memory_limit = static_cast<std::int64_t>(parse_bytes(text));
      },
      "Such as 8GB, with the weights (what is free)");
}

}  // namespace

void run_serve(Flags& flags, Console& console) {
  std::string model;
  ModelOptions model_options;
  ServerOptions options{.api_key = from_environment("GRAFT_API_KEY"),
                        .admin_key = from_environment("GRAFT_ADMIN_KEY")};
  add_model_argument(flags, model);
  flags.add("--served-model-name NAME", options.model_name, "The model's name in requests (MODEL)");
  add_adapter_flags(flags, options);
  add_other_base_flag(flags, model_options);
  add_network_flags(flags, options);
  add_limit_flags(flags, options);
  add_chat_flags(flags, options.chat);
  add_runtime_flags(flags, options.runtime);
  flags.parse();

  std::optional<Server> server;
  SignalWatcher signals([&] {
    console.notice("Finishing the requests under way; a second signal stops at once.");
    server.value().stop();
  });
  Server& running = server.emplace(Model::open(model, console, model_options), options, console);
  signals.defer_stops();
  console.print(fmt::format("Listening on {}\n", running.url()));
  running.run();
  throw Stopped("Stopped.");
}

}  // namespace graft::cli
