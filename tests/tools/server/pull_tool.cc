// pull_tool bytes|time MODEL f32|auto MAX_RANK TARGETS tcp|shm PEER ADAPTER...
//
// Lands each adapter in turn in one slot, as a server does: a folder from the disk, and any other
// name from PEER. `bytes` then writes the slot. `time` prints, for the last adapter, the seconds of
// pulling and landing, of landing alone, and of bare reads.

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>

#include "adapters/targets.h"
#include "fabric/message.h"
#include "platform/arithmetic.h"
#include "runtime/devices.h"
#include "server/adapters/peer_stores.h"

namespace graft {
namespace {

constexpr fabric::Seconds kTimeout{30};
constexpr int kRounds = 21;

// libfabric's reads and nothing else, into memory that is touched and registered already.
class BareReads {
 public:
  BareReads(fabric::Remote store, std::string name, Fabric kind)
      : store_(std::move(store)), name_(std::move(name)), network_(kind) {}

  double seconds(Index size, Index depth) {
    const Json request = {{"name", name_}, {"providers", network_.providers()}};
    const auto reply = store_.call(fabric::kOpenRoute, fabric::write_message(request), kTimeout);
    const fabric::Offer offer = fabric::Offer::parse(reply.body.at("offer"));
    const Index bytes = reply.body.at("manifest").at("bytes");
    // A store's endpoint is replaced after so many offers.
    if (std::exchange(their_endpoint_, offer.endpoint) != offer.endpoint)
      open(offer, reply.local_host, bytes);
    size = std::min(size, bytes);
    const Index chunks = ceil_div(bytes, size);
    const auto start = fabric::Clock::now();
    for (Index started = 0, ended = 0; ended < chunks;) {
      while (started < std::min(chunks, ended + depth) &&
             endpoint_->start({static_cast<std::size_t>(started % depth),
                               std::span(memory_.get() + started % depth * size,
                                         std::min(size, bytes - started * size)),
                               registration_.get(),
                               peer_,
                               {offer.memory.base + started * size, offer.memory.key}})) {
        ++started;
      }
      ended += std::ssize(endpoint_->progress(std::chrono::milliseconds(1)));
    }
    const fabric::Seconds taken = fabric::Clock::now() - start;
    store_.call(fabric::kCloseRoute, fabric::write_message({{"id", fabric::word_text(offer.id)}}),
                kTimeout);
    return taken.count();
  }

 private:
  void open(const fabric::Offer& offer, const std::string& local_host, Index bytes) {
    endpoint_.reset();
    registration_.reset();
    fabric::Domain& domain = network_.domain(offer.provider, local_host);
    memory_ = allocate_host(bytes);
    std::fill_n(memory_.get(), bytes, std::byte{1});
    registration_ =
        domain.register_memory(std::span(memory_.get(), bytes), fabric::Domain::Access::ReadInto);
    endpoint_ = domain.open_endpoint();
    peer_ = endpoint_->add_peer(offer.address);
  }

  fabric::Remote store_;
  std::string name_;
  fabric::Network network_;
  Buffer memory_;
  std::unique_ptr<fabric::Registration> registration_;
  std::unique_ptr<fabric::Endpoint> endpoint_;
  std::uint64_t their_endpoint_ = 0;
  std::uint64_t peer_ = 0;
};

double seconds_of(FunctionRef<void()> work) {
  const auto start = fabric::Clock::now();
  work();
  return fabric::Seconds(fabric::Clock::now() - start).count();
}

std::vector<std::string> split(std::string_view list) {
  std::vector<std::string> parts(1);
  for (const char letter : list) {
    letter == ',' ? void(parts.emplace_back()) : parts.back().push_back(letter);
  }
  return parts;
}

void run(const std::vector<std::string>& words) {
  Reporter quiet;
  const ModelWeights model = ModelWeights::open(words[1], quiet);
  const RuntimeOptions runtime{.precision = words[2] == "f32" ? Precision::F32 : Precision::Auto};
  SlotPool pool({model.modules(), find_slot_targets(model.modules(), split(words[4])),
                 std::stoi(words[3]), slot_type(runtime.precision)},
                1);
  const auto loaded = ModelRuntime::open(model, {}, runtime, quiet);
  const BaseCheck base_check(model, "", false);
  server::AdapterLoader loader(model, *loaded, base_check, {}, quiet);
  const Fabric kind = words[5] == "shm" ? Fabric::Shm : Fabric::Tcp;
  fabric::Puller puller(kind, kTimeout);
  server::PeerStores peers({&words[6], 1}, "", puller, quiet);
  const auto from_peer = [&](const std::string& name, server::PeerStores::Receiver receive) {
    if (!peers.pull(name, receive)) throw Error("the peer has no " + name);
  };
  const auto land = [&](const server::PulledAdapter& pulled) {
    loader.check(pulled, pool.layout()).land(pool, 0);
  };
  const auto pull_and_land = [&](server::OfferedAdapter& offered) {
    const bool is_direct = offered.check_for_landing(loader, pool.layout());
    is_direct ? void(offered.land(pool, 0)) : land(*offered.pull());
  };
  for (const std::string& name : std::span(words).subspan(7)) {
    if (exists(Path(name))) {
      loader.check(name, loader.read(name), pool.layout()).land(pool, 0);
    } else {
      from_peer(name, pull_and_land);
    }
  }
  if (words[0] == "bytes") {
    std::fwrite(pool.slot(0), 1, pool.bytes(), stdout);
    return;
  }

  const std::string& name = words.back();
  std::shared_ptr<const server::PulledAdapter> held;
  from_peer(name, [&](server::OfferedAdapter& offered) { held = offered.pull(); });
  BareReads bare({"http://" + words[6]}, name, kind);
  Json times = {{"bytes", held->image.manifest.bytes}};
  for (int round = 0; round < kRounds; ++round) {
    times["whole"].push_back(seconds_of([&] { from_peer(name, pull_and_land); }));
    times["landing"].push_back(seconds_of([&] { land(*held); }));
    for (const auto& [size, depth] :
         {std::pair{1 << 18, 8}, {1 << 19, 4}, {1 << 20, 4}, {1 << 22, 4}}) {
      times["reads"][fmt::format("{} x {} KiB", depth, size >> 10)].push_back(
          bare.seconds(size, depth));
    }
  }
  fmt::print("{}\n", dump_json(times));
}

}  // namespace
}  // namespace graft

int main(int count, char** arguments) try {
  if (count < 9) throw graft::Error("too few arguments; see the top of pull_tool.cc");
  graft::run({arguments + 1, arguments + count});
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
