#include "export/rounding_meter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "platform/arithmetic.h"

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

RoundingSums RoundingSums::of(std::span<const float> before, std::span<const float> tuned,
                              DType type, const std::byte* encoded) {
  std::vector<float> change(round_up(std::ssize(tuned), kLanes));
  std::vector<float> error(change.size());
  decode_values(type, encoded, std::span(error).first(tuned.size()));
  for (std::size_t i = 0; i < tuned.size(); ++i) {
    change[i] = tuned[i] - before[i];
    error[i] -= tuned[i];
  }
  return {dot(change, change), dot(change, error), dot(error, error)};
}

void RoundingSums::add(const RoundingSums& other, double times) {
  change_change += times * other.change_change;
  change_error += times * other.change_error;
  error_error += times * other.error_error;
}

std::optional<MergeRounding> RoundingSums::rounding() const {
  if (change_change == 0) return std::nullopt;
  // The error has a part that undoes the change, and a part at right angles to it.
  const double lost = (0 - change_error) / change_change;
  const double rest = error_error / change_change - lost * lost;
  return MergeRounding{lost, std::sqrt(std::max(rest, 0.0))};
}

void RoundingMeter::watch(OutputTensor& tensor, LazyTensor before) {
  tensor.observe = [this, base = std::move(before), type = tensor.file_type](
                       Index first, std::span<const float> merged, const std::byte* encoded) {
    std::vector<float> old_values(merged.size());
    base.decode(first, old_values);
    const RoundingSums block = RoundingSums::of(old_values, merged, type, encoded);
    const std::scoped_lock lock(mutex_);
    sums_.add(block, 1);
  };
}

std::optional<MergeRounding> RoundingMeter::result() const { return sums_.rounding(); }

}  // namespace graft
