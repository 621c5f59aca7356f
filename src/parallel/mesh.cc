#include "parallel/mesh.h"

#include <fmt/core.h>

namespace graft {

std::string RankLayout::description() const {
  std::string text = fmt::format("{} data", data());
  if (data() > 1) {
    text += shards == 1 ? " (replicated" : fmt::format(" (in {} shards", shards);
    text += experts == 1 ? ")" : fmt::format(", experts over {})", experts);
  }
  if (tensor > 1) text += fmt::format(" x {} tensor", tensor);
  if (stages > 1) text += fmt::format(" x {} stages", stages);
  return text;
}

Mesh::Mesh(const RankLayout& ranks, const RankGroup& world)
    : layout(ranks), leads(world.rank == 0) {
  const auto connect = [&](int color) {
    return world.comm == nullptr ? nullptr
                                 : communicators_.emplace_back(world.comm->split(color)).get();
  };
  // `size` ranks that lie `stride` apart.
  const auto along = [&](int stride, int size) -> RankGroup {
    const int place = world.rank / stride % size;
    return {place, size, size > 1 ? connect(world.rank - place * stride) : nullptr};
  };
  const auto spread = [&](int stride, int shards, int holders) {
    return Spread{along(stride, shards), along(stride * shards, holders / shards)};
  };
  const int stage_ranks = layout.tensor * layout.data();
  all = world;
  tensor = along(1, layout.tensor);
  data = along(layout.tensor, layout.data());
  experts = along(layout.tensor, layout.experts);
  stages = along(stage_ranks, layout.stages);
  weights = spread(layout.tensor, layout.shards, layout.data());
  if (layout.experts > 1) {
    expert_weights = spread(layout.tensor * layout.experts, layout.expert_shards(),
                            layout.data() / layout.experts);
  }
  if (layout.stages == 1) return;
  const bool is_end = stages.rank == 0 || stages.rank == stages.size - 1;
  Communicator* comm = connect(is_end ? world.rank % stage_ranks : world.rank);
  if (is_end) ends = {stages.rank == 0 ? 0 : 1, 2, comm};
}

void Mesh::connect_gpus(Backend& backend, bool shards_stay_on_host) {
  const auto connect = [&](RankGroup& group, Pattern pattern = Pattern::All) {
    if (group.alone()) return;
    group.device =
        communicators_.emplace_back(graft::connect_gpus(group, backend, pattern, *gpu_bytes_))
            .get();
  };
  connect(tensor);
  connect(experts);
  connect(stages, Pattern::Neighbours);
  if (shards_stay_on_host) return;
  for (RankGroup* group : {&ends, &weights.shards, &weights.replicas, &expert_weights.shards,
                           &expert_weights.replicas}) {
    connect(*group);
    group->comm = group->device;
  }
}

}  // namespace graft
