// peak f32|bf16 [THREADS]: the multiply-add rate of the cores, with nothing loaded or stored.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <string>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "base/machine.h"
#include "base/thread_pool.h"

int main(int count, char** values) {
  using namespace graft;
  const std::vector<std::string> arguments(values + 1, values + count);
  if (arguments.empty() || (arguments[0] != "f32" && arguments[0] != "bf16")) {
    fmt::print(stderr, "usage: peak f32|bf16 [THREADS]\n");
    return 2;
  }
  const DType type = arguments[0] == "f32" ? DType::F32 : DType::BF16;
  const Isa isa = best_isa();
  ThreadPool pool(arguments.size() > 1 ? std::stoi(arguments[1]) : usable_cores());
  std::vector<double> operations(pool.size());
  double best = 0;
  for (int trial = 0; trial < 10; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(pool.size(), [&](Index task, int /*worker*/) {
      operations[task] = run_multiply_adds(type, isa, 40'000'000);
    });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, std::reduce(operations.begin(), operations.end()) / time.count());
  }
  fmt::print("{{\"isa\": \"{}\", \"threads\": {}, \"gflops\": {:.1f}}}\n", isa_name(isa),
             pool.size(), best / 1e9);
}
