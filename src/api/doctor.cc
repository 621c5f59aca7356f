#include "graft/doctor.h"

#include <algorithm>

#include "backend/precision.h"
#include "backend/self_test/self_test.h"
#include "base/units.h"
#include "comm/gpu_links.h"
#include "platform/error.h"
#include "platform/machine.h"
#include "runtime/devices.h"

namespace graft {
namespace {

DeviceCheck check_device(Backend& backend, Precision precision) {
  DeviceCheck result{backend.description(), precision};
  for (Finding& finding : run_self_test(backend, Thoroughness::Full)) {
    result.checks.push_back({std::move(finding.operations), finding.error, finding.allowed});
  }
  return result;
}

std::vector<Gpu> usable_gpus(bool required, std::vector<std::string>& lines) try {
  std::vector<Gpu> gpus = find_gpus();
  for (Gpu& gpu : gpus) {
    try {
      make_cuda_backend(DType::BF16, gpu);
    } catch (const Error& error) {
      gpu.obstacle = error.what();
    }
    lines.push_back(fmt::format("GPU {}: {}, sm_{}, {}{}{}", gpu.number, gpu.name, gpu.architecture,
                                format_bytes(gpu.memory),
                                gpu.obstacle.empty() ? "" : "; not usable: ", gpu.obstacle));
  }
  const std::string first_obstacle = gpus.front().obstacle;
  std::erase_if(gpus, [](const Gpu& gpu) { return !gpu.obstacle.empty(); });
  if (gpus.empty() && required) fail_input("{}", first_obstacle);
  lines.push_back("Libraries: " + gpu_software());
  try {
    if (gpus.size() > 1) require_nccl();
  } catch (const InputError& error) {
    lines.push_back(fmt::format("One GPU at a time: {}", error.what()));
  }
  return gpus;
} catch (const InputError& error) {
  if (required) throw;
  lines.push_back(fmt::format("No GPU in use: {}", error.what()));
  return {};
}

}  // namespace

bool Diagnosis::passed() const {
  return std::ranges::all_of(devices, [](const DeviceCheck& device) {
    return std::ranges::all_of(device.checks, &OperationCheck::passed);
  });
}

Diagnosis diagnose(const RuntimeOptions& options) {
  if (is_8_bit(options.precision)) fail_input("there are checks for f32 and bf16 alone");
  Diagnosis result{{fmt::format("Host: {} cores, {} of memory free", usable_cores(),
                                format_bytes(available_memory()))}};
  std::vector<Gpu> gpus;
  if (options.device != Device::Cpu)
    gpus = usable_gpus(options.device == Device::Cuda, result.hardware);
  for (const Precision precision : {Precision::F32, Precision::BF16}) {
    if (options.precision != Precision::Auto && options.precision != precision) continue;
    if (options.device != Device::Cuda) {
      const auto cpu = make_host_backend({.precision = precision, .threads = options.threads},
                                         Purpose::Training);
      result.devices.push_back(check_device(*cpu, precision));
    }
    for (const Gpu& gpu : gpus) {
      result.devices.push_back(
          check_device(*make_cuda_backend(slot_type(precision), gpu), precision));
    }
  }
  return result;
}

}  // namespace graft
