#include "train/profiling.h"

#include <algorithm>
#include <map>

#include "backend/cpu/peak.h"

namespace graft {

std::vector<OperationTime> list_times(const Profile& profile, double seconds, DType compute,
                                      int threads) {
  std::vector<OperationTime> times;
  std::map<bool, double> peaks;
  for (const Profile::Entry& entry : profile.entries()) {
    OperationTime& time = times.emplace_back(
        OperationTime{entry.name(), entry.calls, entry.seconds, entry.work.flops});
    seconds -= entry.seconds;
    if (threads == 0 || time.flops == 0) continue;
    const bool low_precision = entry.work.low_precision;
    if (!peaks.contains(low_precision))
      peaks[low_precision] = measure_peak(compute, low_precision, threads);
    time.peak_flops_per_second = peaks[low_precision];
  }
  std::ranges::sort(times, std::greater(), &OperationTime::seconds);
  times.push_back({.name = "outside operations", .seconds = std::max(seconds, 0.0)});
  return times;
}

}  // namespace graft
