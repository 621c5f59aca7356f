#pragma once

#include <memory>
#include <optional>

#include "adapters/adapter.h"
#include "backend/gpu.h"
#include "base/token.h"
#include "chat/answer_stream.h"
#include "chat/chat_format.h"
#include "graft/model.h"
#include "graft/options.h"

namespace graft {

/// These settle each `auto`, and throw InputError for what this build or machine cannot do.
int thread_count(const RuntimeOptions& options);
enum class Purpose : std::uint8_t { Training, Inference };

/// By the device or the precision. Throws InputError if the two disagree.
bool insists_on_gpu(const RuntimeOptions& options);

/// The GPU that `options` ask for, or none for the CPU. A machine's ranks each take the one at
/// their `place`. `auto` takes a GPU only if it has room for the `resident` bytes, and says why if
/// not.
std::optional<Gpu> choose_gpu(const RuntimeOptions& options, Index resident, Reporter& reporter,
                              int place = 0);

/// A GPU is first checked against the reference loops.
std::unique_ptr<Backend> make_backend(const RuntimeOptions& options, Purpose purpose,
                                      const std::optional<Gpu>& gpu);
std::unique_ptr<Backend> make_host_backend(const RuntimeOptions& options, Purpose purpose);

/// The device that runs `model` without training it.
std::unique_ptr<Backend> make_inference_backend(const RuntimeOptions& options,
                                                const ModelWeights& model, Reporter& reporter);

/// `model` as `--recompute` and `--quantize` ask for it.
ModelWeights prepare_model(const ModelWeights& model, const RuntimeOptions& options,
                           Reporter& reporter);

/// The type of adapters' slots.
inline DType slot_type(Precision precision) {
  return precision == Precision::F32 ? DType::F32 : DType::BF16;
}

/// The adapter in the order of `model`'s files. Throws InputError if it was opened for another.
AdapterData adapter_for(const Adapter& adapter, const ModelWeights& model);

/// What turns the tokens that answer `prompt` into text.
AnswerStream answer_stream(const ChatFormat& chat, std::span<const TokenId> prompt, bool raw);

/// The end tokens of a model that has no tokenizer.
std::vector<TokenId> configured_end_tokens(const ModelWeights& model);

}  // namespace graft
