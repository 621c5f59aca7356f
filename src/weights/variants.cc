// Other forms of a model's weights.
#include <utility>

#include "base/json.h"
#include "platform/error.h"
#include "weights/gguf_view.h"
#include "weights/held_weight.h"

namespace graft {

ModelWeights ModelWeights::quantized(DType type, ThreadPool& pool, Reporter& reporter) const {
  check_unchanged();
  ModelWeights result(path_, contents_);
  for (ModuleId id = 0; id < modules().size(); ++id) {
    ModuleTensors& own = result.contents_.tensors[id];
    const HeldWeight held = hold_weight(spec(), modules()[id], own, type);
    if (!held.result || !is_quantized(*held.result)) continue;
    std::vector<StoredTensor> parts;
    naming_module(*this, id, [&] {
      for (const HeldMatrix& matrix : held.parts) {
        const QuantizedTensor made = matrix.take({0, matrix.rows.count}, pool);
        result.contents_.storage.push_back(made.storage);
        parts.push_back(made.tensor);
      }
    });
    release_files();
    own.weight.type = parts.front().type;
    if (own.parts.empty()) {
      own.weight = parts.front();
    } else {
      own.parts = std::move(parts);
    }
    if (std::exchange(own.form.transposed, held.transposed) != held.transposed) {
      std::swap(own.weight.shape[1], own.weight.shape[2]);
    }
    reporter.progress("Quantising", static_cast<double>(id), static_cast<double>(modules().size()),
                      "");
  }
  reporter.progress("Quantising", 1, 1, "");
  warn_of_quantizing(*this, type, reporter);
  return result;
}

ModelWeights ModelWeights::as_converted(Reporter& reporter) const {
  check_unchanged();
  ModelWeights result(path_, contents_);
  const std::vector<GgufPlace> places = gguf_places(*this);
  for (ModuleId id = 0; id < places.size(); ++id) {
    StoredTensor& weight = result.contents_.tensors[id].weight;
    if (std::optional<std::vector<float>> values = rounded_by_converter(weight, places[id])) {
      weight = result.contents_.keep(std::move(*values), weight.shape);
    }
  }
  if (result.copied_bytes() == copied_bytes()) {
    reporter.warning(spell_options(
        "@recompute=as-converted has no effect, since GGUF's converter rounds nothing "
        "in this model"));
  }
  return result;
}

ModelWeights ModelWeights::with_model_spec() const {
  ModelWeights result = *this;
  if (gguf() != nullptr) result.contents_.architecture = read_architecture(config());
  return result;
}

ModelWeights ModelWeights::with_vocabulary(const StoredTensor& embedding, const StoredTensor& head,
                                           std::shared_ptr<const void> storage) const {
  const Index size = embedding.row_count();
  for (const ModuleSpec& module : modules()) {
    const bool follows = module.role == Role::NgramEmbedding ||
                         (module.role == Role::PerLayerEmbedding && module.in < size) ||
                         (module.role == Role::Head && module.has_bias);
    if (!follows) continue;
    fail_input("the vocabulary of {} cannot be resized to {} tokens, since '{}' depends on it",
               path_.string(), size, module.name);
  }
  ModelWeights result(path_, contents_);
  ModelContents& contents = result.contents_;
  Json settings = config().json();
  const bool nested = config().has("text_config");
  if (nested) settings["text_config"]["vocab_size"] = size;
  if (!nested || settings.contains("vocab_size")) settings["vocab_size"] = size;
  contents.config = Config::parse(dump_json(settings), config().source());
  Architecture& model = contents.architecture;
  model.text_config = read_architecture(contents.config).text_config;
  model.spec.vocabulary = model.modules.front().in = model.modules.back().out = size;
  contents.tensors.front() = {embedding};
  contents.tensors.back() = {spec().tied_head ? embedding : head};
  contents.storage.push_back(std::move(storage));
  return result;
}

}  // namespace graft
