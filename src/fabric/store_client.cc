#include "fabric/store_client.h"

#include "fabric/message.h"

namespace graft::fabric {

Revisions StoreClient::list(const std::optional<std::vector<std::string>>& names,
                            std::function<bool()> gives_up) const {
  const Json request = {{"names", names ? Json(*names) : Json()}};
  const Remote::Reply reply =
      store_.call(kListRoute, write_message(request), puller_.timeout(), std::move(gives_up));
  return Message(reply.body, "its answer").texts_by_name("adapters");
}

std::optional<StoreClient::Opened> StoreClient::open(const std::string& name) const {
  Remote::Reply reply;
  try {
    // A store that stays full must have the time to say so.
    const auto wait = std::chrono::floor<std::chrono::milliseconds>(
        std::min<Seconds>(0.75 * puller_.timeout(), kMaxRoomWait));
    const Json request = {{"name", name},
                          {"providers", fallback_.order(puller_.providers())},
                          {"wait_ms", wait.count()}};
    reply = store_.call(kOpenRoute, write_message(request), puller_.timeout());
  } catch (const Refusal& refusal) {
    if (refusal.code == "model_not_found") return std::nullopt;
    throw;
  }
  const Message fields(reply.body, "its answer");
  return Opened{{Offer::parse(fields.any("offer")), Manifest::parse(fields.any("manifest")),
                 std::move(reply.local_host)},
                fields.text("revision")};
}

void StoreClient::close(const Offer& offer) const {
  try {
    store_.call(kCloseRoute, write_message({{"id", word_text(offer.id)}}), puller_.timeout());
  } catch (const TransferError&) {  // NOLINT(bugprone-empty-catch)
    // An offer also ends by itself.
  }
}

}  // namespace graft::fabric
