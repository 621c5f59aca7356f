#pragma once

#include "adapters/adapter.h"

// Adapters are read and written in transformers' order. Where a model's file has its outputs or
// inputs in another, B's rows or A's columns must follow them for as long as the adapter runs.
namespace graft {

/// Both share what they do not reorder with `adapter`.
AdapterData adapter_in_stored_order(const AdapterData& adapter, const ModelWeights& model);
AdapterData adapter_in_model_order(const AdapterData& adapter, const ModelWeights& model);

}  // namespace graft
