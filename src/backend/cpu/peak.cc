#include "backend/cpu/peak.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "backend/cpu/kernels/w8a8_gemm.h"
#include "base/thread_pool.h"

namespace graft {

double measure_peak(DType compute_type, bool low_precision, int threads) {
  constexpr Index kRounds = 10'000'000;
  const Isa isa = best_isa();
  const auto spin = low_precision ? cpu::w8a8_kernels(isa, compute_type).spin
                                  : cpu::gemm_kernels(isa, compute_type).spin;
  ThreadPool pool(threads);
  std::vector<double> operations(threads);
  double best = 0;
  for (int trial = 0; trial < 10; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(threads, [&](Index task, int /*worker*/) { operations[task] = spin(kRounds); });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, std::reduce(operations.begin(), operations.end()) / time.count());
  }
  return best;
}

}  // namespace graft
