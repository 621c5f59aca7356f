#pragma once

#include "base/paths.h"
#include "chat/usage/usage_record.h"
#include "weights/identity.h"

namespace graft {

/// What an adapter's record says of `model`, which the user named `name`.
inline BaseRecord record_base(const ModelWeights& model, const std::string& name) {
  return {.name = name,
          .on_hub = !is_present(name),
          .path = absolute(model.path()).lexically_normal(),
          .identity = model_identity(model),
          .merged = UsageRecord::read(model.path()).value_or(UsageRecord()).merged};
}

}  // namespace graft
