#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "tensor/stored_tensor.h"

namespace graft {

struct QuantizedTensor {
  StoredTensor tensor;
  /// Owns what `tensor` points to.
  std::shared_ptr<const void> storage;
};

/// Stores `matrix`, of any type, as `type`, a piece at a time. `type` is NF4, or a self-contained
/// one that fits the rows. NF4 is bitsandbytes': each 64 values share their largest magnitude.
/// Throws InputError as `encode_values` does.
QuantizedTensor quantize(const StoredTensor& matrix, DType type, ThreadPool& pool);

/// `wanted` if its blocks divide `row_length`. Otherwise what llama.cpp takes instead: a type of
/// short blocks that is at least as precise or, failing that, F16.
DType fitting_type(DType wanted, Index row_length);

}  // namespace graft
