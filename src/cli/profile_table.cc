#include "cli/profile_table.h"

#include <fmt/core.h>

namespace graft::cli {

std::string profile_table(std::span<const OperationTime> times) {
  double total = 0;
  for (const OperationTime& time : times) total += time.seconds;
  std::string table = fmt::format("{:<26}{:>9}{:>10}{:>8}{:>11}{:>10}{:>9}\n", "Operation", "Calls",
                                  "Seconds", "Share", "GFLOP", "GFLOP/s", "Of peak");
  for (const auto& [name, calls, seconds, flops, peak] : times) {
    table +=
        fmt::format("{:<26}{:>9}{:>10.3f}{:>7.1f}%", name, calls > 0 ? std::to_string(calls) : "",
                    seconds, total > 0 ? 100 * seconds / total : 0);
    if (flops > 0) table += fmt::format("{:>11.5g}{:>10.1f}", flops / 1e9, flops / seconds / 1e9);
    if (peak > 0) table += fmt::format("{:>8.0f}%", 100 * flops / seconds / peak);
    table += '\n';
  }
  return table;
}

}  // namespace graft::cli
