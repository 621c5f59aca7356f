#pragma once

#include <memory>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "graft/options.h"

namespace graft {

/// These settle each `auto`, and throw InputError for what this build or machine cannot do.
int thread_count(const RuntimeOptions& options);
enum class Purpose : std::uint8_t { Training, Inference };

std::unique_ptr<Backend> make_backend(const RuntimeOptions& options, Purpose purpose);

/// `model` as `--recompute` and `--quantize` ask for it.
Checkpoint prepare_model(const Checkpoint& model, const RuntimeOptions& options,
                         Reporter& reporter);

}  // namespace graft
