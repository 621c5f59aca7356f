#include <optional>

#include "cli/command.h"
#include "graft/server.h"
#include "platform/error.h"
#include "platform/signals.h"

namespace graft::cli {

void run_serve(Flags& flags, Console& console) {
  config::ServeCommand given;
  flags.parse(given);

  std::optional<Server> server;
  SignalWatcher signals([&] {
    console.notice("Finishing the requests under way; a second signal stops at once.");
    server.value().stop();
  });
  Server& running = server.emplace(Model::open(given.model, console, given.model_options),
                                   given.options, console);
  signals.defer_stops();
  console.print(fmt::format("Listening on {}\n", running.url()));
  running.run();
  throw Stopped("Stopped.");
}

}  // namespace graft::cli
