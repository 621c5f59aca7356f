#include "graft/model.h"

#include "adapters/base_record.h"
#include "api/internals.h"
#include "model/adapter_order.h"

namespace graft {

Model::State::State(const std::string& given, const ModelOptions& options, Reporter& reporter)
    : given_name(given),
      place(locate_result(given, ModelFiles::All, reporter)),
      name(place.name),
      model_weights(ModelWeights::open(place.path, reporter)),
      named_record(place.adapter.empty() ? std::nullopt : UsageRecord::read(place.adapter)),
      folder(is_gguf_file(place.path) ? absolute(place.path).parent_path() : place.path),
      usage(Usage::load(model_weights.path(), {}, {})),
      base_check(model_weights, usage.record.merged, options.allow_other_base) {}

Model Model::open(const std::string& name, Reporter& reporter, const ModelOptions& options) {
  Model model;
  model.state_ = std::make_shared<const State>(name, options, reporter);
  return model;
}

const std::filesystem::path& Model::path() const { return state_->model_weights.path(); }
const std::filesystem::path& Model::folder() const { return state_->folder; }

Adapter Adapter::open(const std::filesystem::path& folder, const Model& model, Reporter& reporter) {
  Adapter adapter;
  adapter.state_ = std::make_shared<const State>(
      State{folder, model, read_adapter(folder, Internals::of(model).model_weights, reporter),
            Internals::of(model).usage.with_adapter(folder)});
  Internals::of(model).base_check.check(folder);
  return adapter;
}

std::optional<Adapter> adapter_in_use(const Model& model, const std::optional<Adapter>& given,
                                      Reporter& reporter) {
  const Path path = Internals::of(model).place.adapter_or(given ? Internals::of(*given).folder : "",
                                                          option("adapter"));
  return given || path.empty() ? given : Adapter::open(path, model, reporter);
}

AdapterData adapter_for(const Adapter& adapter, const ModelWeights& model) {
  const auto& state = Internals::of(adapter);
  const ModelWeights& its_model = Internals::of(state.model).model_weights;
  if (&its_model != &model && its_model.fingerprint() != model.fingerprint()) {
    fail_input("{} was opened for another model", state.folder.string());
  }
  return adapter_in_stored_order(state.data, model);
}

BaseRecord base_record_of(const Model& model, const RuntimeOptions& runtime) {
  BaseRecord record = record_base(Internals::of(model).model_weights, Internals::of(model).name);
  record.quantize = runtime.quantize;
  record.recompute = runtime.recompute;
  return record;
}

Usage usage_of(const Model& model, const std::optional<Adapter>& adapter, const ChatOptions& chat) {
  Usage usage = adapter ? Internals::of(*adapter).usage : Internals::of(model).usage;
  usage.options = chat;
  return usage;
}

RuntimeOptions runtime_for(const Model& model, RuntimeOptions runtime) {
  const std::optional<UsageRecord>& record = Internals::of(model).named_record;
  if (!record || !record->base) return runtime;
  if (runtime.quantize == Quantize::None) runtime.quantize = record->base->quantize;
  if (runtime.recompute == Recompute::AsForward) runtime.recompute = record->base->recompute;
  return runtime;
}

}  // namespace graft
