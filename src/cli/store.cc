#include "graft/store.h"

#include <optional>

#include "cli/command.h"
#include "platform/error.h"
#include "platform/signals.h"

namespace graft::cli {

void run_store(Flags& flags, Console& console) {
  config::StoreCommand given;
  flags.parse(given);

  std::optional<AdapterStore> store;
  SignalWatcher signals([&] { store.value().stop(); });
  AdapterStore& running = store.emplace(given.options, console);
  signals.defer_stops();
  console.print(fmt::format("Listening on {}\n", running.url()));
  running.run();
  throw Stopped("Stopped.");
}

}  // namespace graft::cli
