#include "api/run_inputs.h"

#include "adapters/vocabulary.h"
#include "api/internals.h"
#include "model/adapter_order.h"
#include "runtime/devices.h"
#include "train/checkpoints/shard_files.h"
#include "train/options.h"
#include "train/untrained_targets.h"
#include "weights/held_weight.h"

namespace graft {

RunInputs::RunInputs(const Model& model, const TrainOptions& options, const RuntimeOptions& runtime,
                     const RunClaim& claim, bool leads, Reporter& reporter)
    : base(Internals::of(model).model_weights) {
  open_weights(model, options, claim, reporter);
  check_options_fit(options, base, adapter ? &*adapter : nullptr, reporter);
  read_data(model, options, claim, runtime.threads, reporter);
  if (adapter && leads) {
    usage.keep_sampling_of(options.init_adapter);
    usage.record.base = base_record_of(model, options.runtime);
  }
  if (adapter && !claim.earlier) {
    adapt_untrained_targets(*adapter, base, *data,
                            chat ? std::optional(chat->assets().tokenizer) : std::nullopt,
                            reporter);
  }

  // Each rank quantises its own part, later.
  if (!running) running = prepare_model(base, {.recompute = runtime.recompute}, reporter);
  if (const std::optional<DType> type = quantized_type(runtime.quantize))
    warn_of_quantizing(base, *type, reporter);
  // A checkpoint is in transformers' form, so full tuning has that form from the start.
  if (!adapter) running = running->with_model_spec();
}

// A checkpoint is an ordinary adapter or model in f32, so resuming opens it as one. Only a model
// that several ranks saved is not.
void RunInputs::open_weights(const Model& model, const TrainOptions& options, const RunClaim& claim,
                             Reporter& reporter) {
  const auto open = [&](const Path& folder) {
    if (options.method != Method::Full) {
      adapter = read_adapter(folder, base, reporter);
    } else if (!holds_shards(folder)) {
      running = ModelWeights::open(folder, reporter);
    }
  };
  if (claim.resumed_step > 0) {
    claim.read_checkpoint(open);
  } else if (!options.init_adapter.empty()) {
    open(options.init_adapter);
    Internals::of(model).base_check.check(options.init_adapter);
  } else if (options.method != Method::Full) {
    adapter = make_adapter(base, new_adapter_settings(options));
  }
  if (!adapter) return;
  base = model_for(&*adapter, base);
  adapter = adapter_in_stored_order(*adapter, base);
  adapter->dropout = options.dropout;
}

void RunInputs::read_data(const Model& model, const TrainOptions& options, const RunClaim& claim,
                          int threads, Reporter& reporter) {
  Usage inherited = Usage::load(model.path(), options.init_adapter, options.chat);
  // A run goes on with the prompts that it began with, whatever it inherited then.
  if (claim.earlier) {
    inherited.record = UsageRecord::read(claim.folder->checkpoint_path(claim.resumed_step))
                           .value_or(UsageRecord());
  }
  if (options.data.raw) inherited.record.prompt.raw = RawPrompts::None;
  const std::string& given = options.data.prompt_template;
  if (options.data.raw || (!given.empty() && given != inherited.record.columns.prompt_template)) {
    inherited.record.prompt.frame = {};
  }
  TextFrontEnd text(std::move(inherited), base.spec(), reporter, claim.unix_time);
  data.emplace(text.load(options.data, threads));
  if (!claim.earlier) text.check_rows_are_whole(*data, options.data);
  usage = text.usage_after(data->habits(), options.data);
  if (!options.eval_data.empty()) eval_data.emplace(text.load(eval_options(options), threads));
  if (eval_data && !claim.earlier) text.check_rows_are_whole(*eval_data, eval_options(options));
  if (text.is_loaded()) chat = text.chat();
}

}  // namespace graft
