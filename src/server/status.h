#pragma once

#include <string>

#include "base/json_fwd.h"
#include "server/adapters/registry.h"
#include "server/inference_loop.h"

namespace graft::server {

/// In Prometheus's text format. `responses` counts them by status.
std::string metrics_text(const InferenceLoop::Status& model,
                         const AdapterRegistry::Status& adapters,
                         const std::map<int, Index>& responses);

Json describe_slots(const AdapterRegistry::Status& adapters);

}  // namespace graft::server
