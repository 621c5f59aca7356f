#pragma once

#include "base/function_ref.h"
#include "base/json_fwd.h"
#include "graft/reporter.h"
#include "server/http/connection.h"

namespace graft::server {

void respond(Connection& connection, const Json& body);

/// OpenAI's form of an error.
std::string error_body(const HttpError& error);

/// Has `answer` answer each of a connection's requests, and turns what it throws into a refusal.
/// `count` gets each response's status.
void answer_requests(
    Connection& connection, Reporter& reporter, FunctionRef<void(const RequestHead&)> answer,
    FunctionRef<void(int)> count = [](int /*status*/) {});

}  // namespace graft::server
