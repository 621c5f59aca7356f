#include "export/export.h"

#include <algorithm>

#include "adapters/vocabulary.h"
#include "api/internals.h"
#include "base/hash.h"
#include "export/keeping_type.h"
#include "export/type_mix.h"
#include "graft/export.h"
#include "platform/error.h"
#include "runtime/devices.h"
#include "train/agreement.h"
#include "weights/gguf_view.h"

namespace graft {
namespace {

void check_options(const ExportOptions& options) {
  const bool is_mix = is_type_mix(options.type);
  if (options.format == ExportFormat::HuggingFace && (is_mix || options.type == ExportType::Q8_0)) {
    fail_input(
        "@format=hf takes @type f32, f16, bf16 or source; for a quantised one use @format=gguf");
  }
  if (options.format == ExportFormat::GgufAdapter) {
    if (!options.adapter) fail_input("@format=gguf-adapter needs @adapter");
    if (is_mix || options.type == ExportType::Source)
      fail_input("@format=gguf-adapter takes @type f32, f16, bf16 or q8_0");
  }
  if (options.format == ExportFormat::Peft) {
    if (!options.adapter) fail_input("@format=peft needs @adapter");
    if (options.type.value_or(ExportType::F32) != ExportType::F32)
      fail_input("@format=peft takes only @type f32");
  }
  if (options.format != ExportFormat::HuggingFace && options.shard_bytes) {
    fail_input("@shard-size has no effect without @format=hf");
  }
  if (options.shard_bytes == 0U) fail_input("@shard-size must be above 0");
}

bool rounds_a_computed_value(const ModelWeights& model) {
  const std::vector<GgufPlace> places = gguf_places(model);
  for (ModuleId id = 0; id < places.size(); ++id) {
    if (places[id].is_computed() && model.tensors(id).weight.type == DType::F16) return true;
  }
  return false;
}

void warn_of_flags(const ExportJob& job) {
  const ExportOptions& options = job.options;
  const bool is_gguf = options.format == ExportFormat::Gguf;
  if (options.recompute && !is_gguf) {
    job.reporter.warning(format_message("@recompute has no effect without @format=gguf"));
  } else if (options.recompute && (job.model.gguf() || !rounds_a_computed_value(job.model))) {
    job.reporter.warning(
        format_message("@recompute has no effect: no value of this model is computed from f16"));
  }
}

void report(const MergeRounding& rounding, bool has_type, Reporter& reporter) {
  const std::string facts = fmt::format(
      "rounding lost {:.1f}% of the adapter's change, and added noise {:.2g} times its size",
      100 * std::max(0.0, rounding.lost), rounding.noise);
  if (rounding.lost > kMaxLost) {
    reporter.warning(
        format_message("the fine-tune is weakened: {}; without @type it is kept", facts));
  } else {
    const bool is_noisy = has_type && rounding.noise > 1;
    reporter.notice(
        fmt::format("the fine-tune is {}: {}", is_noisy ? "there, but blurred" : "kept", facts));
  }
}

std::optional<ExportResult> export_with_adapter(const Model& model, const ExportOptions& options,
                                                Reporter& reporter) {
  check_options(options);
  const auto* adapter = options.adapter ? &Internals::of(*options.adapter) : nullptr;
  if (adapter != nullptr && &Internals::of(adapter->model) != &Internals::of(model)) {
    fail_input("the adapter {} was opened for another model", adapter->folder.string());
  }
  ModelWeights model_weights =
      model_for(adapter != nullptr ? &adapter->data : nullptr, Internals::of(model).model_weights);
  if (model_weights.gguf() != nullptr && options.format == ExportFormat::Gguf &&
      model_weights.spec().vocabulary != Internals::of(model).model_weights.spec().vocabulary) {
    fail_input(
        "the adapter resizes the vocabulary that {} holds; merge it with @format=hf, and export "
        "that folder",
        model_weights.path().string());
  }
  Usage usage = usage_of(model, options.adapter, options.chat);
  if (adapter != nullptr &&
      (options.format == ExportFormat::Gguf || options.format == ExportFormat::HuggingFace)) {
    // An adapter has learnt the error of the weights that it was trained on.
    const Quantize quantize = runtime_for(model, {}).quantize;
    model_weights =
        prepare_model(model_weights, {.threads = options.threads, .quantize = quantize}, reporter);
    usage.record.merged = fmt::format("{:016x}", hash_text(Internals::of(model).usage.record.merged,
                                                           adapter_fingerprint(adapter->data)));
  }
  const ExportJob job{model_weights,
                      Internals::of(model).model_weights,
                      Internals::of(model).name,
                      adapter != nullptr ? &adapter->data : nullptr,
                      adapter != nullptr ? adapter->folder : Path(),
                      usage,
                      options,
                      thread_count({.threads = options.threads}),
                      reporter};
  warn_of_flags(job);
  std::optional<ExportResult> result = run_export_job(job);
  if (result && result->rounding) report(*result->rounding, options.type.has_value(), reporter);
  return result;
}

}  // namespace

std::optional<ExportResult> export_model(const Model& model, const ExportOptions& options,
                                         Reporter& reporter) {
  ExportOptions chosen = options;
  chosen.adapter = adapter_in_use(model, options.adapter, reporter);
  return export_with_adapter(model, chosen, reporter);
}

}  // namespace graft
