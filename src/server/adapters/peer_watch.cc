#include "server/adapters/peer_watch.h"

#include "platform/error.h"
#include "server/http/connection.h"

namespace graft::server {

PeerWatch::PeerWatch(AdapterRegistry& adapters, PeerStores& peers, Reporter& reporter)
    : adapters_(adapters), peers_(peers), reporter_(reporter), rounds_(peers.size()) {
  for (std::size_t peer = 0; peer < peers.size(); ++peer) {
    threads_.emplace_back([this, peer](const std::stop_token& stop) { watch(peer, stop); });
  }
}

void PeerWatch::watch(std::size_t peer, const std::stop_token& stop) {
  constexpr std::chrono::seconds kInterval{2};
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  const auto stops = [&] { return stop.stop_requested(); };
  std::map<std::string, Trouble> troubles;
  while (!sleep.wait_for(lock, stop, kInterval, stops)) {
    const std::map<std::string, PeerRevision> held = adapters_.from_peers();
    std::erase_if(troubles, [&](const auto& entry) { return !held.contains(entry.first); });
    peers_.keep_contents(peer, [&](const std::string& name) { return held.contains(name); });
    // Nobody else asks a silent peer for its names.
    if (held.empty() && !peers_.is_silent(peer)) continue;
    std::vector<std::string> names;
    for (const auto& entry : held) names.push_back(entry.first);
    const fabric::Revisions listed = peers_.revisions(peer, names, stops);
    Round round;
    for (const auto& [name, own] : held) {
      if (stops()) return;
      const auto found = listed.find(name);
      if (found != listed.end() &&
          (!has_turn(peer, name, own) ||
           follow(peer, name, found->second, own.revision, troubles[name], stop))) {
        round.gives.insert(name);
      } else {
        round.passes[name] = own.revision;
      }
    }
    const std::scoped_lock shared(mutex_);
    rounds_[peer] = std::move(round);
  }
}

// Only the peer that filled the slot need not wait to hear from those before it.
bool PeerWatch::has_turn(std::size_t peer, const std::string& name,
                         const PeerRevision& held) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(std::span(rounds_).first(peer), [&](const Round& earlier) {
    if (held.peer == peer) return !earlier.gives.contains(name);
    const auto passed = earlier.passes.find(name);
    return passed != earlier.passes.end() && passed->second == held.revision;
  });
}

bool PeerWatch::follow(std::size_t peer, const std::string& name, const std::string& revision,
                       const std::string& held, Trouble& trouble, const std::stop_token& stop) {
  std::string content = peers_.content_of(peer, name, revision);
  const auto is_new = [&] { return content != held && content != trouble.refused; };
  if (!content.empty() && !is_new()) return content == held;
  const auto warn = [&](const std::exception& error) {
    reporter_.warning(fmt::format("cannot take '{}' from {}, so the version in its slot stays: {}",
                                  name, peers_.url(peer), error.what()));
  };
  try {
    std::shared_ptr<const PulledAdapter> pulled;
    const auto is_wanted = [&](const std::string& offered) {
      content = offered;
      return is_new();
    };
    peers_.pull_from(peer, name, is_wanted,
                     [&](OfferedAdapter& offered) { pulled = offered.pull(); });
    trouble.logged.clear();
    if (!pulled) return content == held;
    const auto still_wanted = [&] {
      if (stop.stop_requested()) throw ClientGone();
    };
    if (adapters_.follow(name, pulled, still_wanted)) {
      reporter_.notice(fmt::format("loaded a new version of {}", pulled->source));
    }
    return true;
  } catch (const ClientGone&) {
    return false;
  } catch (const InputError& error) {
    warn(error);
    trouble.refused = content;
  } catch (const std::exception& error) {
    if (std::exchange(trouble.logged, revision) != revision) warn(error);
  }
  return false;
}

}  // namespace graft::server
