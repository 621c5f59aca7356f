#include <optional>

#include "cli/command.h"
#include "graft/server.h"
#include "graft/store.h"
#include "platform/error.h"
#include "platform/signals.h"

namespace graft::cli {
namespace {

template <class Listener>
[[noreturn]] void listen_until_stopped(Listener& listener, SignalWatcher& signals,
                                       Console& console) {
  signals.defer_stops();
  console.print(fmt::format("Listening on {}\n", listener.url()));
  listener.run();
  throw Stopped("Stopped.");
}

}  // namespace

void run_serve(Flags& flags, Console& console) {
  config::ServeCommand given;
  flags.parse(given);

  std::optional<Server> server;
  SignalWatcher signals([&] {
    console.notice("Finishing the requests under way; a second signal stops at once.");
    server.value().stop();
  });
  server.emplace(Model::open(given.model, console, given.model_options), given.options, console);
  listen_until_stopped(*server, signals, console);
}

void run_store(Flags& flags, Console& console) {
  config::StoreCommand given;
  flags.parse(given);

  std::optional<AdapterStore> store;
  SignalWatcher signals([&] { store.value().stop(); });
  listen_until_stopped(store.emplace(given.options, console), signals, console);
}

}  // namespace graft::cli
