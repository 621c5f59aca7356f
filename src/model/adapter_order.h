#pragma once

#include "lora/adapter.h"

// Adapters are read and written with transformers' order of outputs. Where a model's file has its
// rows in another order, B's rows must follow them for as long as the adapter runs.
namespace graft {

/// Both share what they do not reorder with `adapter`.
AdapterData adapter_in_stored_order(const AdapterData& adapter, const Checkpoint& model);
AdapterData adapter_in_model_order(const AdapterData& adapter, const Checkpoint& model);

}  // namespace graft
