#include "server/adapters/publications.h"

#include "base/error.h"
#include "fabric/message.h"

namespace graft::server {
namespace {

[[noreturn]] void refuse_stranger() {
  throw HttpError(403,
                  "a server without a key takes adapters only from its own machine; set "
                  "GRAFT_ADMIN_KEY on both sides");
}

}  // namespace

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

std::string Publications::publish(const Json& body, const Connection& connection,
                                  Reporter& reporter) {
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
  return fabric::write_message({{"system_fingerprint", published.version}});
}

}  // namespace graft::server
