#include "server/http/responses.h"

#include "base/json.h"
#include "fabric/protocol.h"
#include "platform/error.h"

namespace graft::server {

void respond(Connection& connection, const Json& body) {
  connection.respond(200, "application/json", dump_json(body));
}

std::string error_body(const HttpError& error) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  return dump_json({{"error",
                     {{"message", error.what()},
                      {"type", error.status >= 500 ? "server_error" : "invalid_request_error"},
                      {"param", or_null(error.param)},
                      {"code", or_null(error.code)}}}});
}

void answer_requests(Connection& connection, Reporter& reporter,
                     FunctionRef<void(const RequestHead&)> answer, FunctionRef<void(int)> count) {
  const auto refuse = [&](const HttpError& error) {
    count(error.status);
    if (!connection.sends_events()) {
      return connection.respond(error.status, "application/json", error_body(error));
    }
    connection.send_event(error_body(error));
    connection.end_events();
  };
  while (true) {
    try {
      const std::optional<RequestHead> head = connection.read_head();
      if (!head) return;
      answer(*head);
      count(200);
    } catch (const ClientGone&) {
      return;
    } catch (const HttpError& error) {
      refuse(error);
    } catch (const InputError& error) {
      refuse({400, error.what()});
    } catch (const fabric::Refusal& error) {
      refuse({400, error.what(), {}, error.code});
    } catch (const fabric::TransferError& error) {
      // Whoever pulls has made a 502 of its own faults, so this one is in the request.
      refuse({400, error.what()});
    } catch (const std::exception& error) {
      reporter.warning(fmt::format("a request failed: {}", error.what()));
      refuse({500, error.what()});
    }
  }
}

}  // namespace graft::server
