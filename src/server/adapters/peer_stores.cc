#include "server/adapters/peer_stores.h"

#include <future>
#include <numeric>

#include "base/error.h"
#include "formats/http.h"
#include "server/http/connection.h"

namespace graft::server {
namespace {

constexpr std::size_t kMaxPeers = 64;
// For so long a peer that failed is asked last, and its failures are not logged again.
constexpr std::chrono::seconds kDistrust{10};

}  // namespace

PeerStores::PeerStores(std::span<const std::string> addresses, const std::string& key,
                       fabric::Puller& puller, Reporter& reporter)
    : reporter_(reporter) {
  if (addresses.size() > kMaxPeers) fail_input("--peer may be given {} times at most", kMaxPeers);
  for (const std::string& address : addresses) {
    peers_.emplace_back(fabric::Remote{base_url(address), key}, puller);
  }
  if (!peers_.empty()) puller.providers();
}

bool PeerStores::failed_lately(std::size_t peer) const {
  const fabric::Clock::time_point failed = peers_[peer].failed;
  return failed != fabric::Clock::time_point() && fabric::Clock::now() - failed < kDistrust;
}

void PeerStores::note_failure(std::size_t peer, std::string_view message) {
  if (!failed_lately(peer)) {
    reporter_.warning(fmt::format("the peer {}: {}", peers_[peer].store.url(), message));
  }
  peers_[peer].failed = fabric::Clock::now();
}

fabric::Revisions PeerStores::revisions(std::size_t peer,
                                        const std::optional<std::vector<std::string>>& names) try {
  return peers_[peer].store.list(names);
} catch (const fabric::TransferError& error) {
  note_failure(peer, error.what());
  return {};
}

std::set<std::string> PeerStores::names_among(
    const std::optional<std::vector<std::string>>& names) {
  std::vector<std::future<fabric::Revisions>> answers;
  for (std::size_t peer = 0; peer < size(); ++peer) {
    answers.push_back(std::async(std::launch::async, [&, peer] { return revisions(peer, names); }));
  }
  std::set<std::string> found;
  for (std::future<fabric::Revisions>& answer : answers) {
    for (const auto& [name, revision] : answer.get()) {
      if (is_adapter_name(name)) found.insert(name);
    }
  }
  return found;
}

std::set<std::string> PeerStores::names() { return names_among(std::nullopt); }

bool PeerStores::has(const std::string& name) {
  return is_adapter_name(name) && names_among(std::vector{name}).contains(name);
}

bool PeerStores::pull_from(std::size_t peer, const std::string& name, Receiver receive) {
  const fabric::StoreClient& store = peers_[peer].store;
  std::optional<fabric::StoreClient::Opened> opened = store.open(name);
  if (!opened) return false;
  OfferedAdapter offered(store, std::move(opened->opening),
                         fmt::format("'{}' from {}", name, store.url()),
                         {peer, std::move(opened->revision)});
  receive(offered);
  return true;
}

bool PeerStores::pull(const std::string& name, Receiver receive) {
  if (!is_adapter_name(name)) return false;
  std::vector<std::size_t> order(size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [this](std::size_t peer) { return !failed_lately(peer); });
  std::string failures;
  bool only_the_adapter_is_at_fault = true;
  for (const std::size_t peer : order) {
    try {
      if (pull_from(peer, name, receive)) return true;
    } catch (const InputError&) {
      throw;
    } catch (const Error& error) {
      const auto* refusal = dynamic_cast<const fabric::Refusal*>(&error);
      if (refusal == nullptr || refusal->status != 400 || !refusal->code.empty()) {
        only_the_adapter_is_at_fault = false;
        note_failure(peer, fmt::format("cannot pull '{}': {}", name, error.what()));
      }
      failures += fmt::format("{}{}: {}", failures.empty() ? "" : "; ", peers_[peer].store.url(),
                              error.what());
    }
  }
  if (failures.empty()) return false;
  throw HttpError(only_the_adapter_is_at_fault ? 400 : 502,
                  fmt::format("no peer gave the adapter '{}'. {}", name, failures));
}

}  // namespace graft::server
