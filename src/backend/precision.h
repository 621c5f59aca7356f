#pragma once

#include <array>

#include "graft/options.h"

namespace graft {

/// Whether training multiplies by frozen weights in int8 or FP8.
constexpr bool is_8_bit(Precision precision) {
  return precision == Precision::Int8 || precision == Precision::FP8;
}

/// Which frozen weights those are.
struct LowPrecision {
  bool linears = false;
  bool head_and_experts = false;

  static constexpr LowPrecision of(Precision precision) {
    return {is_8_bit(precision), precision == Precision::Int8};
  }
};

/// As --precision spells it.
constexpr const char* precision_name(Precision precision) {
  constexpr std::array kNames{"auto", "f32", "bf16", "int8", "fp8"};
  return kNames.at(static_cast<std::size_t>(precision));
}

}  // namespace graft
