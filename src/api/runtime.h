#pragma once

#include <memory>

#include "backend/backend.h"
#include "base/token.h"
#include "graft/model.h"
#include "graft/options.h"
#include "lora/adapter.h"

namespace graft {

/// These settle each `auto`, and throw InputError for what this build or machine cannot do.
int thread_count(const RuntimeOptions& options);
enum class Purpose : std::uint8_t { Training, Inference };

std::unique_ptr<Backend> make_backend(const RuntimeOptions& options, Purpose purpose);

/// `model` as `--recompute` and `--quantize` ask for it.
Checkpoint prepare_model(const Checkpoint& model, const RuntimeOptions& options,
                         Reporter& reporter);

/// The type of adapters' slots.
inline DType slot_type(Precision precision) {
  return precision == Precision::F32 ? DType::F32 : DType::BF16;
}

/// The adapter in the order of `model`'s files. Throws InputError if it was opened for another.
AdapterData adapter_for(const Adapter& adapter, const Checkpoint& model);

/// The end tokens of a model that has no tokenizer.
std::vector<TokenId> configured_end_tokens(const Checkpoint& model);

}  // namespace graft
