#include "report/series.h"

#include <algorithm>
#include <cmath>

namespace graft {
namespace {

constexpr std::size_t kMaxBuckets = 256;

Series::Bucket merged(const Series::Bucket& left, const Series::Bucket& right) {
  const std::int64_t points = left.points + right.points;
  const double weight = static_cast<double>(right.points) / static_cast<double>(points);
  return {std::lerp(left.step, right.step, weight), std::lerp(left.value, right.value, weight),
          std::min(left.lowest, right.lowest), std::max(left.highest, right.highest), points};
}

}  // namespace

void Series::add(std::int64_t step, double value) {
  if (!std::isfinite(value)) return;
  const Bucket point{static_cast<double>(step), value, value, value, 1};
  if (!buckets_.empty() && buckets_.back().points < bucket_points_) {
    buckets_.back() = merged(buckets_.back(), point);
    return;
  }
  if (buckets_.size() == kMaxBuckets) {
    for (std::size_t i = 0; i < kMaxBuckets / 2; ++i) {
      buckets_[i] = merged(buckets_[2 * i], buckets_[2 * i + 1]);
    }
    buckets_.resize(kMaxBuckets / 2);
    bucket_points_ *= 2;
  }
  buckets_.push_back(point);
}

}  // namespace graft
