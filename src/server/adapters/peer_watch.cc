#include "server/adapters/peer_watch.h"

#include "base/error.h"
#include "server/http/connection.h"

namespace graft::server {
namespace {

constexpr std::chrono::seconds kInterval{2};

}  // namespace

PeerWatch::PeerWatch(AdapterRegistry& adapters, PeerStores& peers, Reporter& reporter)
    : adapters_(adapters), peers_(peers), reporter_(reporter) {
  for (std::size_t peer = 0; peer < peers.size(); ++peer) {
    threads_.emplace_back([this, peer](const std::stop_token& stop) { watch(peer, stop); });
  }
}

void PeerWatch::watch(std::size_t peer, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  Refused refused;
  while (!sleep.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) {
    const fabric::Revisions held = adapters_.revisions_from(peer);
    std::erase_if(refused, [&](const auto& entry) { return !held.contains(entry.first); });
    if (held.empty()) continue;
    std::vector<std::string> names;
    for (const auto& entry : held) names.push_back(entry.first);
    for (const auto& [name, revision] : peers_.revisions(peer, names)) {
      const auto own = held.find(name);
      if (own == held.end() || own->second == revision || refused[name] == revision) continue;
      if (!stop.stop_requested()) follow(peer, name, revision, refused, stop);
    }
  }
}

void PeerWatch::follow(std::size_t peer, const std::string& name, const std::string& revision,
                       Refused& refused, const std::stop_token& stop) {
  const auto warn = [&](const std::exception& error) {
    reporter_.warning(fmt::format("'{}' has changed at its peer, but the old version stays: {}",
                                  name, error.what()));
  };
  try {
    std::shared_ptr<const PulledAdapter> pulled;
    peers_.pull_from(peer, name, [&](OfferedAdapter& offered) { pulled = offered.pull(); });
    const auto still_wanted = [&] {
      if (stop.stop_requested()) throw ClientGone();
    };
    if (pulled && adapters_.follow(name, pulled, still_wanted)) {
      reporter_.notice(fmt::format("loaded a new version of {}", pulled->source));
    }
  } catch (const ClientGone&) {
    return;
  } catch (const InputError& error) {
    warn(error);
    refused[name] = revision;
  } catch (const fabric::Refusal& error) {
    warn(error);
    refused[name] = revision;
  } catch (const std::exception& error) {
    warn(error);
  }
}

}  // namespace graft::server
