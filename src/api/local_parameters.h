#pragma once

#include "graft/trainer.h"
#include "train/optim/parameter_group.h"

namespace graft {

/// A rank's pieces as the API shows them: joined by tensor, or else by block.
std::vector<LocalParameter> list_local_parameters(std::span<const TensorPiece> pieces,
                                                  const ModelWeights& model, bool by_tensor);

}  // namespace graft
