// peak f32|bf16|int8 [THREADS]: the multiply-add rate of the cores, with nothing loaded or stored.

#include "backend/cpu/peak.h"

#include <fmt/core.h>

#include <string>
#include <vector>

#include "backend/cpu/isa.h"
#include "platform/machine.h"

int main(int count, char** values) {
  using namespace graft;
  const std::vector<std::string> arguments(values + 1, values + count);
  const std::string type = arguments.empty() ? "" : arguments[0];
  if (type != "f32" && type != "bf16" && type != "int8") {
    fmt::print(stderr, "usage: peak f32|bf16|int8 [THREADS]\n");
    return 2;
  }
  const int threads = arguments.size() > 1 ? std::stoi(arguments[1]) : usable_cores();
  const double peak =
      measure_peak(type == "bf16" ? DType::BF16 : DType::F32, type == "int8", threads);
  const Isa isa = best_isa();
  fmt::print(R"({{"isa": "{}", "bf16": {}, "int8": {}, "threads": {}, "gflops": {:.1f}}}{})",
             isa_name(isa), multiplies_bf16(isa), multiplies_int8(isa), threads, peak / 1e9, '\n');
}
