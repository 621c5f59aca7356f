#include "graft/store.h"

#include <optional>

#include "base/units.h"
#include "cli/command.h"
#include "cli/common_flags.h"
#include "platform/error.h"
#include "platform/signals.h"

namespace graft::cli {

void run_store(Flags& flags, Console& console) {
  StoreOptions options{.key = admin_key()};
  flags.add("DIR", options.folder, "A folder of adapter folders").required();
  flags.add_action(
      "--memory-limit SIZE",
      [&](std::string_view text) { options.memory_limit = parse_bytes(text); },
      "Adapters to keep in memory, such as 8GB (half of what is free)");
  flags.section("Network");
  flags.add("--host HOST", options.host, "The address to listen on (127.0.0.1)");
  flags.add("--port N", options.port, "0 takes any free one (8001)");
  flags.add("--no-auth", options.no_auth, "Listen beyond loopback without GRAFT_ADMIN_KEY");
  add_list_flag(flags, "--allowed-host NAME", options.allowed_hosts,
                "A name to answer to without a key; may be repeated");
  add_fabric_flag(flags, options.fabric);
  flags.parse();

  std::optional<AdapterStore> store;
  SignalWatcher signals([&] { store.value().stop(); });
  AdapterStore& running = store.emplace(options, console);
  signals.defer_stops();
  console.print(fmt::format("Listening on {}\n", running.url()));
  running.run();
  throw Stopped("Stopped.");
}

}  // namespace graft::cli
