#pragma once

#include "backend/backend.h"
#include "tensor/stored_tensor.h"

namespace graft {

/// Backend::upload for a whole tensor, scales included. `tensor`'s memory must outlive `holder`.
struct DeviceTensor {
  DeviceTensor(Backend& backend, const StoredTensor& tensor);

  Matrix matrix;
  std::shared_ptr<const void> holder;
};

}  // namespace graft
