#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/isa.h"

namespace graft {

/// How activations are multiplied by the transpose of a weight in one of GGUF's block types.
enum class QuantizedDots : std::uint8_t {
  /// As every other GEMM.
  Float,
  /// Each 32 activations are rounded to int8 with one scale. The weights stay exact.
  /// Over eight rows stay floats where the processor would gain nothing. A backend that rounds this
  /// much also caches keys and values in bf16.
  Int8,
};

/// The tuned CPU path. Its results have the same bits for every number of threads.
std::unique_ptr<Backend> make_cpu_backend(DType compute_type, Isa isa, int threads,
                                          QuantizedDots dots = QuantizedDots::Float);

}  // namespace graft
