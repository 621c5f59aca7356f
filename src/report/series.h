#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace graft {

/// One figure over a run's steps, in a space that does not grow with them. Past a few hundred
/// points, neighbours share a bucket.
class Series {
 public:
  struct Bucket {
    /// The means of its points.
    double step = 0;
    double value = 0;
    double lowest = 0;
    double highest = 0;
    std::int64_t points = 0;
  };

  /// In the order of the steps. A value that is not finite is left out.
  void add(std::int64_t step, double value);

  std::span<const Bucket> buckets() const { return buckets_; }
  bool is_merged() const { return bucket_points_ > 1; }

 private:
  std::vector<Bucket> buckets_;
  std::int64_t bucket_points_ = 1;
};

}  // namespace graft
