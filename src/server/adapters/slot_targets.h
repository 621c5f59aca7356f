#pragma once

#include "graft/server.h"
#include "server/adapters/served_adapter.h"

namespace graft::server {

/// `options`, with the head among the slots' targets if `model` has untrained tokens. Training adds
/// a pair for their rows unasked, so a server must take one unasked.
ServerOptions with_room_for_token_rows(ServerOptions options, const ModelWeights& model,
                                       const ServedAdapter& base);

}  // namespace graft::server
