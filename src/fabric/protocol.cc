#include "fabric/protocol.h"

#include <random>

#include "base/hash.h"
#include "fabric/message.h"
#include "formats/http.h"
#include "platform/error.h"

namespace graft::fabric {
namespace {

constexpr Seconds kMinOfferTime{10};
constexpr double kMinBytesPerSecond = 2e6;

std::string lacks_route(std::string_view url) {
  const std::size_t path = url.find('/', url.find("://") + 3);
  if (path == std::string_view::npos) {
    return spell_options(
        "it lacks the route; @peer takes a `graft store`, and @publish a `graft serve`");
  }
  return fmt::format("it has nothing under the path {}; give {} alone", url.substr(path),
                     url.substr(0, path));
}

// These are OpenSSL's words for an answer in plain text.
bool lacks_tls(std::string_view failure) {
  return failure.find("wrong version number") != std::string_view::npos ||
         failure.find("packet length too long") != std::string_view::npos;
}

[[noreturn]] void refuse(std::string_view url, const PostReply& reply, const Json& body) {
  const auto field = [&](const char* name) {
    const Json::json_pointer place(std::string("/error/") + name);
    return body.contains(place) && body[place].is_string() ? body[place].get<std::string>() : "";
  };
  std::string message = fmt::format("HTTP {}: {:.1000}", reply.status, field("message"));
  if (reply.status == 401) {
    message = "it did not take the key; set GRAFT_ADMIN_KEY to the same on both sides";
  } else if (reply.status == 404 && field("code").empty()) {
    message = lacks_route(url);
  } else if (!field("message").empty()) {
    message = fmt::format("{:.1000}", field("message"));
  }
  const bool may_pass = reply.status >= 500 || reply.status == 408 || reply.status == 429;
  if (may_pass) throw TransferError(message);
  throw Refusal(reply.status, field("code"), message);
}

}  // namespace

Seconds offer_time(Index bytes) {
  return kMinOfferTime + Seconds(static_cast<double>(bytes) / kMinBytesPerSecond);
}

Offer Offer::parse(const Json& json) {
  const Message fields(json, "the offer");
  return {fields.word("id"),
          fields.text("provider"),
          fields.hex("address", 1, kMaxAddressBytes),
          fields.word("endpoint"),
          {fields.word("base"), fields.word("key")}};
}

Json Offer::to_json() const {
  return {{"id", word_text(id)},
          {"provider", provider},
          {"address", to_hex(address)},
          {"endpoint", word_text(endpoint)},
          {"base", word_text(memory.base)},
          {"key", word_text(memory.key)}};
}

std::uint64_t random_word() {
  std::random_device entropy;
  return std::uint64_t{entropy()} << 32 | entropy();
}

std::string word_text(std::uint64_t word) { return fmt::format("{:016x}", word); }

std::string write_message(Json fields, std::string_view manifest) {
  fields["protocol"] = kProtocol;
  std::string text = dump_json(fields);
  if (manifest.empty()) return text;
  text.pop_back();
  return text.append(R"(,"manifest":)").append(manifest).append("}");
}

void check_protocol(const Json& message) {
  const Json& version = Message(message, "the message").any("protocol");
  if (version == kProtocol) return;
  throw Refusal(400, "protocol",
                fmt::format("protocol version {:.40} has met version {}; run the same release of "
                            "Graft on both sides",
                            dump_json(version), kProtocol));
}

Remote::Reply Remote::call(std::string_view route, std::string_view message, Seconds timeout,
                           std::function<bool()> gives_up) const {
  PostReply reply = post_json(url + std::string(route), message,
                              {key, timeout, kMaxReplyBytes, std::move(gives_up)});
  if (reply.status == 0) {
    throw TransferError(lacks_tls(reply.body)
                            ? "it does not speak TLS; begin its address with http://"
                            : reply.body);
  }
  Json body;
  try {
    body = parse_json(reply.body, "its answer");
  } catch (const InputError& error) {
    if (reply.status == 200) throw TransferError(error.what());
  }
  if (reply.status != 200) refuse(url, reply, body);
  check_protocol(body);
  return {std::move(body), std::move(reply.local_host)};
}

}  // namespace graft::fabric
