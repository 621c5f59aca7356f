#include <algorithm>

#include "graft/objective.h"

namespace graft {

double CrossEntropy::loss(const RowValues& logprobs, RowValues& gradient) const {
  std::size_t count = 0;
  double sum = 0;
  for (const std::vector<float>& row : logprobs) {
    count += row.size();
    for (const float logprob : row) sum -= logprob;
  }
  for (std::vector<float>& row : gradient) std::ranges::fill(row, -1 / static_cast<float>(count));
  return sum / static_cast<double>(count);
}

}  // namespace graft
