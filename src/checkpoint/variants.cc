// A checkpoint's other forms.
#include <utility>

#include "checkpoint/gguf_view.h"
#include "checkpoint/held_weight.h"

namespace graft {

Checkpoint Checkpoint::quantized(DType type, ThreadPool& pool, Reporter& reporter) const {
  Checkpoint result = *this;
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

Checkpoint Checkpoint::as_converted(Reporter& reporter) const {
  Checkpoint result = *this;
  const std::vector<GgufPlace> places = gguf_places(*this);
  for (ModuleId id = 0; id < places.size(); ++id) {
    StoredTensor& weight = result.contents_.tensors[id].weight;
    if (std::optional<std::vector<float>> values = rounded_by_converter(weight, places[id])) {
      weight = result.contents_.keep(std::move(*values), weight.shape);
    }
  }
  if (result.copied_bytes() == copied_bytes()) {
    reporter.warning(
        "--recompute as-converted has no effect, since GGUF's converter rounds nothing in this "
        "model");
  }
  return result;
}

Checkpoint Checkpoint::with_model_spec() const {
  Checkpoint result = *this;
  if (gguf() != nullptr) result.contents_.architecture = read_architecture(config());
  return result;
}

}  // namespace graft
