#pragma once

#include "base/function_ref.h"
#include "ops/pass.h"

namespace graft {

/// Has `body` add to a residual stream of just those rows of `stream` that reach the head. It is
/// for work on single tokens, after which nothing reads the others.
void on_output_rows(Pass& pass, Residual& residual, FunctionRef<void(Residual&)> body);

}  // namespace graft
