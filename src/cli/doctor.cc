#include <fmt/format.h>

#include "backend/precision.h"
#include "cli/command.h"
#include "cli/json_text.h"
#include "graft/doctor.h"
#include "platform/error.h"

namespace graft::cli {
namespace {

std::string diagnosis_as_text(const Diagnosis& diagnosis) {
  std::string text = fmt::format("{}\n", fmt::join(diagnosis.hardware, "\n"));
  for (const auto& [device, precision, checks] : diagnosis.devices) {
    text += fmt::format("\n{} in {}, against the reference:\n", device, precision_name(precision));
    for (const OperationCheck& check : checks) {
      text += fmt::format("  {:36}{:7}{:.1e} of {:.1e} allowed\n", check.operations,
                          check.passed() ? "ok" : "WRONG", check.error, check.allowed);
    }
  }
  return text;
}

std::string diagnosis_as_json(const Diagnosis& diagnosis) {
  Json all = Json::array();
  for (const auto& [device, precision, checks] : diagnosis.devices) {
    for (const OperationCheck& check : checks) {
      all.push_back({{"device", device},
                     {"precision", precision_name(precision)},
                     {"operations", check.operations},
                     {"error", check.error},
                     {"allowed", check.allowed},
                     {"passed", check.passed()}});
    }
  }
  return json_line(
      {{"passed", diagnosis.passed()}, {"hardware", diagnosis.hardware}, {"checks", all}});
}

}  // namespace

void run_doctor(Flags& flags, Console& console) {
  RuntimeOptions options;
  bool json = false;
  flags.add("--device", config::choice(options.device, "auto|cpu|cuda"),
            "auto checks the CPU and each GPU");
  flags.add("--precision", config::choice(options.precision, "auto|f32|bf16"), "auto checks both");
  config::add_threads(flags, options.threads);
  flags.add("--json", json, "Print one JSON object");
  flags.parse();

  const Diagnosis diagnosis = diagnose(options);
  console.print(json ? diagnosis_as_json(diagnosis) : diagnosis_as_text(diagnosis));
  if (!diagnosis.passed())
    fail("some operations give wrong results here; do not use that device, and please report this");
}

}  // namespace graft::cli
