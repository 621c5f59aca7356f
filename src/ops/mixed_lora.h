#pragma once

// LoRA in a batch whose runs of tokens have adapters of their own. There is no backward pass.

#include <span>

#include "ops/module.h"
#include "ops/pass.h"

namespace graft {

/// Calls `body(first, count, lora)` for each run whose adapter has LoRA on `module`. The module's
/// input has `rows` rows: one for each token, or for each output.
template <class Body>
void for_each_adapted(const Batch& batch, const Module& module, Index rows, const Body& body) {
  for (const AdapterRun& run : batch.adapters) {
    const Lora lora = run.lora_of(module);
    const Range range = rows == batch.size() ? run.tokens : run.outputs;
    if (lora && range.count > 0) body(range.first, range.count, lora);
  }
}

struct AdaptedOutput {
  const Module* module = nullptr;
  Matrix y;
};

/// Adds each run's updates to the outputs of linear layers that read `x`.
void add_run_updates(Pass& pass, const Matrix& x, std::span<const AdaptedOutput> outputs);

}  // namespace graft
