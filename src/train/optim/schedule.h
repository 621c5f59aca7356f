#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "graft/train_options.h"

namespace graft {

/// transformers' schedules. As there, a warm-up's first step has a rate of 0.
struct LearningRate {
  Schedule schedule = Schedule::Cosine;
  double peak = 0;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;

  double after(std::int64_t steps_done) const {
    if (steps_done < warmup_steps) {
      return peak * (static_cast<double>(steps_done) / static_cast<double>(warmup_steps));
    }
    const auto length = static_cast<double>(std::max<std::int64_t>(total_steps - warmup_steps, 1));
    const double progress = static_cast<double>(steps_done - warmup_steps) / length;
    switch (schedule) {
      case Schedule::Cosine:
        return peak * (0.5 * (1 + std::cos(std::numbers::pi * progress)));
      case Schedule::Linear:
        return peak * (static_cast<double>(total_steps - steps_done) / length);
      case Schedule::Constant:
        break;
    }
    return peak;
  }
};

}  // namespace graft
