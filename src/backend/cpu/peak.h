#pragma once

#include "tensor/matrix.h"

namespace graft {

/// The operations a second of `threads` threads that run nothing but the multiply-add instructions
/// of the GEMMs, in the compute type or in int8. It is the best of ten trials.
double measure_peak(DType compute_type, bool low_precision, int threads);

}  // namespace graft
