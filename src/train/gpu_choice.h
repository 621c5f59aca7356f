#pragma once

#include <optional>

#include "backend/gpu.h"
#include "comm/world.h"
#include "graft/train_options.h"
#include "parallel/mesh.h"
#include "weights/model_weights.h"

namespace graft {

/// Roughly what a rank's device holds between micro-batches, which is enough to tell whether to try
/// a GPU.
Index resident_bytes(const TrainOptions& options, const ModelWeights& model,
                     const RankLayout& layout);

/// `own`, if every rank has a GPU to itself and they can reach each other. Otherwise none or, for a
/// user who `insists`, InputError on all ranks.
std::optional<Gpu> agree_on_gpus(World& world, const std::optional<Gpu>& own, bool insists,
                                 Reporter& reporter);

}  // namespace graft
