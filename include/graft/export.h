#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "graft/model.h"
#include "graft/options.h"
#include "graft/reporter.h"

namespace graft {

enum class ExportFormat {
  /// One GGUF file with the adapter merged in, and an Ollama Modelfile beside it.
  Gguf,
  /// A Hugging Face folder with the adapter merged in.
  HuggingFace,
  /// The adapter alone, for llama.cpp's --lora.
  GgufAdapter,
  /// The adapter alone as a PEFT folder, under the names that PEFT gives on this model.
  Peft,
};

/// The first four are the types of llama.cpp's converter, the next two its quantiser's mixes.
/// With the last, each tensor keeps its type, whatever that costs a fine-tune.
enum class ExportType { F32, F16, BF16, Q8_0, Q4_0, Q4_K_M, Source };

struct ExportOptions {
  std::filesystem::path output;
  ExportFormat format = ExportFormat::Gguf;
  /// It must have been opened for the same model.
  std::optional<Adapter> adapter;
  /// By default the narrowest, from the source's on, that keeps the fine-tune, or F32 for an
  /// adapter alone. A folder takes no quantised type.
  std::optional<ExportType> type;
  /// By default AsConverted.
  std::optional<Recompute> recompute;
  /// The template goes into every format; the system message and variables into the Modelfile.
  ChatOptions chat;
  /// The most that one of a folder's weight files holds. By default 5 GB.
  std::optional<std::uint64_t> shard_bytes;
  /// Replace an earlier export. The model's and the adapter's own files are never replaced.
  bool overwrite = false;
  /// 0 for the cores that this process may use.
  int threads = 0;
  /// If set, it is asked before anything is written and after every few megabytes, on the caller's
  /// thread. False stops the export.
  std::function<bool()> go_on;
};

/// What rounding to the output's types did to the adapter's change of the weights.
struct MergeRounding {
  /// The fraction of the change that was undone: 0 if all of it is there, 1 if none is.
  double lost = 0;
  /// The norm of the remaining error in the changed tensors, over the norm of the change.
  double noise = 0;
};

struct ExportResult {
  /// The size of the tensors written.
  std::int64_t weight_bytes = 0;
  /// Empty if none was written.
  std::filesystem::path modelfile;
  /// Set if an adapter that changes something was merged.
  std::optional<MergeRounding> rounding;
};

/// Writes `model` or its adapter for another runtime, a block of rows at a time. Gives nothing if
/// `go_on` stopped it. Then, as after an error, it leaves no output and keeps any earlier one.
std::optional<ExportResult> export_model(const Model& model, const ExportOptions& options,
                                         Reporter& reporter);

}  // namespace graft
