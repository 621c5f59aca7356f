#pragma once

#include <string>
#include <vector>

#include "graft/options.h"

namespace graft {

/// How some operations on a device compare with Graft's plain reference loops.
struct OperationCheck {
  std::string operations;
  /// The largest difference in any result, as a fraction of that result's largest value.
  double error = 0;
  double allowed = 0;

  /// False too if the error is not a number.
  bool passed() const { return error <= allowed; }
};

/// One device in one precision.
struct DeviceCheck {
  std::string device;
  Precision precision = Precision::F32;
  std::vector<OperationCheck> checks;
};

/// What `graft doctor` finds.
struct Diagnosis {
  /// For people: a line on the memory, and on each GPU and library, or on why there is none.
  std::vector<std::string> hardware;
  std::vector<DeviceCheck> devices;

  bool passed() const;
};

/// Checks the CPU and each usable GPU, in f32 and in bf16, unless `options` name a device or a
/// precision. Throws InputError if they name a GPU and none is usable.
Diagnosis diagnose(const RuntimeOptions& options = {});

}  // namespace graft
