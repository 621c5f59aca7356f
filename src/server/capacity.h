#pragma once

#include "adapters/slot_pool.h"
#include "generate/scheduler.h"
#include "graft/server.h"
#include "runtime/model_runtime.h"

namespace graft::server {

/// How a server shares out its memory.
struct Capacity {
  SlotLayout layout;
  Index slots = 0;
  /// 0 if only the pinned adapters have slots.
  Index max_loras = 0;
  SchedulerLimits limits;
  Index max_length = 0;
};

/// `pinned` are the adapters named at the start. Throws InputError, with the flags that would help,
/// for options that are out of range or do not fit.
Capacity plan_capacity(const ServerOptions& options, ModelRuntime& runtime,
                       std::span<const AdapterData> pinned, Reporter& reporter);

}  // namespace graft::server
