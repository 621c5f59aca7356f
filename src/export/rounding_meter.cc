#include "export/rounding_meter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"

namespace graft {
namespace {

/// Sums kept apart, so that the compiler may use vectors.
constexpr Index kLanes = 8;

double dot(const std::vector<float>& left, const std::vector<float>& right) {
  std::array<double, kLanes> sums{};
  for (std::size_t first = 0; first < left.size(); first += kLanes) {
    for (Index i = 0; i < kLanes; ++i) sums[i] += double{left[first + i]} * right[first + i];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

void RoundingMeter::watch(OutputTensor& tensor, LazyTensor before) {
  tensor.observe = [this, base = std::move(before), type = tensor.file_type](
                       Index first, std::span<const float> merged, const std::byte* encoded) {
    std::vector<float> change(round_up(std::ssize(merged), kLanes));
    std::vector<float> error(change.size());
    base.decode(first, std::span(change).first(merged.size()));
    decode_values(type, encoded, std::span(error).first(merged.size()));
    for (std::size_t i = 0; i < merged.size(); ++i) {
      change[i] = merged[i] - change[i];
      error[i] -= merged[i];
    }
    const Sums block{dot(change, change), dot(change, error), dot(error, error)};
    const std::scoped_lock lock(mutex_);
    sums_.change_change += block.change_change;
    sums_.change_error += block.change_error;
    sums_.error_error += block.error_error;
  };
}

std::optional<MergeRounding> RoundingMeter::result() const {
  if (sums_.change_change == 0) return std::nullopt;
  // The error has a part that undoes the change, and a part at right angles to it.
  const double lost = (0 - sums_.change_error) / sums_.change_change;
  const double rest = sums_.error_error / sums_.change_change - lost * lost;
  return MergeRounding{lost, std::sqrt(std::max(rest, 0.0))};
}

}  // namespace graft
