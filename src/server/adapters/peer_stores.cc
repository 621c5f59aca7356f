#include "server/adapters/peer_stores.h"

#include <future>
#include <numeric>

#include "formats/http.h"
#include "platform/error.h"
#include "server/http/connection.h"

namespace graft::server {
namespace {

constexpr std::size_t kMaxPeers = 64;
// For so long a peer that failed is asked last, and its failures are not logged again.
constexpr std::chrono::seconds kDistrust{10};

bool is_the_adapters_fault(const Error& error) {
  const auto* refusal = dynamic_cast<const fabric::Refusal*>(&error);
  if (refusal != nullptr) return refusal->status == 400 && refusal->code.empty();
  return dynamic_cast<const InputError*>(&error) != nullptr;
}

}  // namespace

PeerStores::PeerStores(std::span<const std::string> addresses, const std::string& key,
                       fabric::Puller& puller, Reporter& reporter)
    : reporter_(reporter) {
  if (addresses.size() > kMaxPeers) fail_input("@peer may be given {} times at most", kMaxPeers);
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
  if (!failed_lately(peer) && !is_silent(peer)) {
    reporter_.warning(fmt::format("the peer {}: {}", peers_[peer].store.url(), message));
  }
  peers_[peer].failed = fabric::Clock::now();
}

fabric::Revisions PeerStores::revisions(std::size_t peer,
                                        const std::optional<std::vector<std::string>>& names,
                                        const std::function<bool()>& gives_up) {
  const fabric::StoreClient& store = peers_[peer].store;
  const fabric::Clock::time_point start = fabric::Clock::now();
  try {
    fabric::Revisions revisions = store.list(names, gives_up);
    peers_[peer].is_silent = false;
    return revisions;
  } catch (const fabric::TransferError& error) {
    if (gives_up && gives_up()) return {};
    note_failure(peer, error.what());
    // One that fails at once costs nothing to ask again.
    peers_[peer].is_silent = fabric::Clock::now() - start > store.puller().timeout() / 2;
    return {};
  }
}

std::string PeerStores::content_of(std::size_t peer, const std::string& name,
                                   const std::string& revision) const {
  const std::scoped_lock lock(mutex_);
  const auto seen = peers_[peer].seen.find(name);
  const bool is_known = seen != peers_[peer].seen.end() && seen->second.revision == revision;
  return is_known ? seen->second.content : "";
}

void PeerStores::keep_contents(std::size_t peer, FunctionRef<bool(const std::string&)> keeps) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(peers_[peer].seen, [&](const auto& entry) { return !keeps(entry.first); });
}

std::set<std::string> PeerStores::names(const std::optional<std::vector<std::string>>& among) {
  std::vector<std::future<fabric::Revisions>> answers;
  for (std::size_t peer = 0; peer < size(); ++peer) {
    if (is_silent(peer)) continue;
    answers.push_back(std::async(std::launch::async, [&, peer] { return revisions(peer, among); }));
  }
  std::set<std::string> found;
  for (std::future<fabric::Revisions>& answer : answers) {
    for (const auto& [name, revision] : answer.get()) {
      if (is_adapter_name(name)) found.insert(name);
    }
  }
  return found;
}

bool PeerStores::has(const std::string& name) {
  return is_adapter_name(name) && names(std::vector{name}).contains(name);
}

bool PeerStores::pull_from(std::size_t peer, const std::string& name, Wanted is_wanted,
                           Receiver receive) {
  const fabric::StoreClient& store = peers_[peer].store;
  for (std::set<std::string> failed;;) {
    std::optional<fabric::StoreClient::Opened> opened = store.open(name);
    peers_[peer].is_silent = false;
    if (!opened) return false;
    const std::string content = to_hex(opened->opening.manifest.content_hash());
    {
      const std::scoped_lock lock(mutex_);
      peers_[peer].seen[name] = {std::move(opened->revision), content};
    }
    try {
      OfferedAdapter offered(store, std::move(opened->opening),
                             fmt::format("'{}' from {}", name, store.url()), {peer, content});
      if (is_wanted(content)) receive(offered);
      return true;
    } catch (const fabric::ProviderError& error) {
      const std::optional<std::string> warning = store.fall_back(error);
      if (!warning || !failed.insert(error.provider).second) throw;
      reporter_.warning(fmt::format("the peer {}: {}", store.url(), *warning));
    }
  }
}

bool PeerStores::pull(const std::string& name, Receiver receive) {
  if (!is_adapter_name(name)) return false;
  std::vector<std::size_t> order(size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [this](std::size_t peer) { return !failed_lately(peer); });
  std::string answers;
  bool any_failed = false;
  bool only_the_adapter_is_at_fault = true;
  const auto any_content = [](const std::string& /*content*/) { return true; };
  for (const std::size_t peer : order) {
    std::string answer = "it has none of that name";
    try {
      if (pull_from(peer, name, any_content, receive)) return true;
    } catch (const Error& error) {
      any_failed = true;
      answer = error.what();
      if (!is_the_adapters_fault(error)) {
        only_the_adapter_is_at_fault = false;
        note_failure(peer, fmt::format("cannot pull '{}': {}", name, answer));
      }
    }
    answers += fmt::format("{}{}: {}", answers.empty() ? "" : "; ", url(peer), answer);
  }
  if (!any_failed) return false;
  throw HttpError(only_the_adapter_is_at_fault ? 400 : 502,
                  fmt::format("no peer gave the adapter '{}'. {}", name, answers));
}

}  // namespace graft::server
