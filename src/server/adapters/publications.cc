#include "server/adapters/publications.h"

#include "base/paths.h"
#include "fabric/message.h"
#include "platform/error.h"

namespace graft::server {
namespace {

[[noreturn]] void refuse_stranger() {
  throw HttpError(403,
                  "a server without a key takes adapters only from its own machine; set "
                  "GRAFT_ADMIN_KEY on both sides");
}

Path weights_of(const Path& adapter) {
  return is_folder(adapter) ? adapter / kAdapterWeightsFile : adapter;
}

bool is_written_after(const Path& adapter, const Path& file) {
  std::error_code gone;
  return last_write_time(weights_of(adapter), gone) > last_write_time(file, gone);
}

// The adapters on this machine that publications of the same name stand in for.
class LocalAdapters {
 public:
  LocalAdapters(const std::vector<NamedAdapter>& pinned, AdapterFolder folder)
      : folder_(std::move(folder)) {
    for (const NamedAdapter& pin : pinned) pinned_[pin.name] = pin.path;
  }

  std::optional<Path> path(const std::string& name) const {
    const auto pin = pinned_.find(name);
    return pin != pinned_.end() ? pin->second : folder_.find(name);
  }

  // Of its weights when they were first asked for. Zero if there is no such adapter.
  Digest digest(const std::string& name) try {
    if (const auto known = digests.find(name); known != digests.end()) return known->second;
    const std::optional<Path> adapter = path(name);
    if (!adapter) return {};
    Sha256 hasher;
    hasher.add(MappedFile(weights_of(*adapter)).bytes());
    return digests[name] = hasher.finish();
  } catch (const InputError&) {
    return {};
  }

  std::map<std::string, Digest> digests;

 private:
  std::map<std::string, Path> pinned_;
  AdapterFolder folder_;
};

}  // namespace

void Publications::restore(const std::vector<NamedAdapter>& pinned, const AdapterFolder& folder,
                           Reporter& reporter) {
  LocalAdapters local(pinned, folder);
  for (const SlotTable::Slot& slot : adapters_.status().slots) {
    if (slot.adapter) local.digests[slot.name] = slot.adapter->digest;
  }
  for (const Path& file : kept_.files()) {
    try {
      const Publication kept = Publication::read(file);
      const std::optional<Path> own = local.path(kept.name);
      // The time alone would not do: a fresh copy of the old adapter is newer too.
      if (own && is_written_after(*own, file) && local.digest(kept.name) != kept.pinned) {
        reporter.notice(fmt::format("{} is newer than the published '{}', and replaces it",
                                    own->string(), kept.name));
        kept_.forget(kept.name);
        continue;
      }
      adapters_.check_has_room();
      adapters_.check_new_name(kept.name);
      adapters_.publish(kept.name, kept.adapter, [] {});
      reporter.notice(fmt::format("'{}' is step {}, as it was last published", kept.name,
                                  kept.adapter->provenance.step.value()));
    } catch (const InputError& error) {
      fail_input("cannot serve what was last published: {}. To start without it, remove {}",
                 error.what(), file.string());
    }
  }
  adapters_.on_publication(
      [&kept = kept_, local](const std::string& name, AdapterRegistry::Pulled adapter) mutable {
        if (!adapter) return kept.forget(name);
        kept.keep({name, std::move(adapter), local.digest(name)});
      });
}

void Publications::await_disk(const std::string& name) {
  const std::string failure = kept_.await(name);
  if (failure.empty()) return;
  fail_input(
      "the server has changed '{}', but a restart would undo that: {}; start it with a @state-dir "
      "that it can write to",
      name, failure);
}

void Publications::check_caller(const Json& body, const Connection& connection) const {
  if (!has_key_ && !is_loopback(connection.remote_host())) refuse_stranger();
  fabric::check_protocol(body);
  adapters_.check_has_room();
}

std::string Publications::hello(const Json& body, const Connection& connection) {
  check_caller(body, connection);
  return fabric::write_message(
      {{"instance", fabric::word_text(instance_)}, {"providers", puller_.providers()}});
}

std::string Publications::publish(const Json& body, Connection& connection, Reporter& reporter) {
  check_caller(body, connection);
  const fabric::Message request(body, "the request");
  const std::string& name = request.text("name");
  const Index step = request.count("step", std::numeric_limits<Index>::max());
  adapters_.check_new_name(name);
  const fabric::Offer offer = fabric::Offer::parse(request.any("offer"));
  // A proxy on this machine makes anyone look local, but must not make the server call out.
  if (!has_key_ && offer.provider.starts_with("tcp") &&
      !is_loopback(fabric::host_of(offer.provider, offer.address))) {
    refuse_stranger();
  }
  const fabric::Opening opening{offer, fabric::Manifest::parse(request.any("manifest")),
                                connection.local_host()};
  // A version may wait long for its slot, and its manifest is small beside it.
  connection.release_body();
  std::shared_ptr<const PulledAdapter> pulled;
  try {
    pulled = std::make_shared<const PulledAdapter>(PulledAdapter{
        puller_.pull(opening), fmt::format("the published '{}'", name), {.step = step}});
  } catch (const fabric::Refusal&) {
    throw;
  } catch (const fabric::TransferError& error) {
    throw HttpError(502, fmt::format("the server could not read the adapter: {}", error.what()));
  }
  // A trainer that has given up on this version may have sent a newer one.
  connection.check_present();
  const AdapterRegistry::Published published =
      adapters_.publish(name, pulled, [&] { connection.check_present(); });
  if (published.is_first) {
    reporter.notice(
        fmt::format("a trainer publishes '{}', from step {} on{}", name, step,
                    published.displaces ? ", in place of the adapter that had the name" : ""));
  }
  await_disk(name);
  return fabric::write_message({{"system_fingerprint", published.version}});
}

}  // namespace graft::server
