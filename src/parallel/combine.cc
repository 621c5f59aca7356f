#include <algorithm>
#include <cmath>
#include <functional>

#include "graft/parallel.h"
#include "platform/error.h"

namespace graft {

ShardStepResult combine(std::span<const ShardStepResult> shards) {
  if (shards.empty()) fail_input("there are no shards' results to combine");
  ShardStepResult whole{.partial_output = std::vector<float>(shards[0].partial_output.size())};
  double loss_sum = 0;
  double squared_norm = 0;
  for (const ShardStepResult& shard : shards) {
    if (shard.partial_output.size() != whole.partial_output.size()) {
      fail_input("shards' outputs of {} and {} values cannot be combined",
                 whole.partial_output.size(), shard.partial_output.size());
    }
    std::ranges::transform(whole.partial_output, shard.partial_output, whole.partial_output.begin(),
                           std::plus());
    // The mean of no samples may be anything.
    if (shard.samples > 0) loss_sum += double{shard.loss} * static_cast<double>(shard.samples);
    squared_norm += double{shard.grad_norm} * shard.grad_norm;
    whole.samples += shard.samples;
  }
  whole.loss = static_cast<float>(loss_sum / std::max(static_cast<double>(whole.samples), 1.0));
  whole.grad_norm = static_cast<float>(std::sqrt(squared_norm));
  return whole;
}

}  // namespace graft
