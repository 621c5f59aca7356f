#include <algorithm>
#include <cmath>
#include <deque>

#include "base/error.h"
#include "checkpoint/gguf_view.h"
#include "lora/gguf_adapter.h"

namespace graft {
namespace {

constexpr std::string_view kEndingA = ".weight.lora_a";
constexpr std::string_view kEndingB = ".weight.lora_b";
constexpr const char* kAlphaKey = "adapter.lora.alpha";
constexpr std::string_view kCheckBase = "check that this is the model it was trained on";

bool holds_adapter(const Gguf& file) { return file.text("general.type", "") == "adapter"; }

void check_kind(const Gguf& file) {
  if (!holds_adapter(file)) {
    fail_input(
        "{} is not an adapter: its 'general.type' is '{:.100}'; if it is a model, give it "
        "as MODEL",
        file.source(), file.text("general.type", "model"));
  }
  if (file.text("adapter.type") != "lora")
    file.refuse("adapter.type", "but only lora is supported");
  if (file.has("adapter.alora.invocation_tokens")) {
    fail_input(
        "{}: 'adapter.alora.invocation_tokens' makes it an activated LoRA, which is not "
        "supported; use a plain LoRA adapter",
        file.source());
  }
  if (!std::isfinite(file.number(kAlphaKey, 0))) file.refuse(kAlphaKey, "but must be finite");
}

GgufAdapter::Pair read_pair(const Gguf& file, const std::string& module) {
  const std::string a = module + std::string(kEndingA);
  const std::string b = module + std::string(kEndingB);
  if (!file.contains(a) || !file.contains(b)) {
    fail_input("{}: tensor '{:.200}' lacks the other half of its LoRA pair; convert it again",
               file.source(), file.contains(a) ? a : b);
  }
  GgufAdapter::Pair pair{file.get(a), file.get(b)};
  // A writer may leave out the last dimension of a matrix that has one row.
  for (Shape* shape : {&pair.a.shape, &pair.b.shape}) {
    if (shape->size() == 1) shape->insert(shape->begin(), 1);
  }
  if (pair.a.shape.size() != 2 || pair.b.shape.size() != 2 || pair.rank() < 1 ||
      pair.rank() > kMaxLoraRank) {
    fail_input(
        "{}: tensor '{:.200}' has shape {} and its partner {}, which make no LoRA pair of a "
        "rank from 1 to {}",
        file.source(), a, format_shape(pair.a.shape), format_shape(pair.b.shape), kMaxLoraRank);
  }
  return pair;
}

// The file, and the factors that cannot be used in place.
struct Storage {
  GgufAdapter adapter;
  std::deque<std::vector<float>> copies;

  StoredTensor keep(const LazyTensor& tensor) {
    return StoredTensor::of(copies.emplace_back(tensor.to_f32()), tensor.shape);
  }

  StoredTensor in_floats(const StoredTensor& tensor) {
    return is_quantized(tensor.type) ? keep(LazyTensor::of(tensor)) : tensor;
  }

  LoraPair resolve(const GgufAdapter::Pair& pair, ModuleId id, const ModuleSpec& module,
                   const GgufPlace& place) {
    const bool is_embedding = module.kind == ModuleKind::Embedding;
    const Index rank = pair.rank();
    check(pair.a, is_embedding ? Shape{module.in, rank} : Shape{rank, module.in}, place, kEndingA);
    check(pair.b, {module.out, rank}, place, kEndingB);
    return {id, is_embedding ? keep(LazyTensor::of(pair.a).transposed()) : in_floats(pair.a),
            place.form.outputs ? keep(in_model_order(LazyTensor::of(pair.b), place.form))
                               : in_floats(pair.b),
            adapter.alpha(pair)};
  }

  void check(const StoredTensor& tensor, const Shape& shape, const GgufPlace& place,
             std::string_view ending) const {
    if (tensor.shape == shape) return;
    fail_input("{}: tensor '{}{}' has shape {}, but the model needs {}; {}", adapter.file.source(),
               place.name, ending, format_shape(tensor.shape), format_shape(shape), kCheckBase);
  }
};

}  // namespace

bool is_gguf_adapter(const Path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored) && is_gguf_file(path) && holds_adapter(Gguf::open(path));
}

GgufAdapter GgufAdapter::open(const Path& path) {
  GgufAdapter adapter{Gguf::open(path)};
  check_kind(adapter.file);
  for (const std::string& name : adapter.file.names()) {
    if (name.ends_with(kEndingA) || name.ends_with(kEndingB)) {
      const std::string module = name.substr(0, name.size() - kEndingA.size());
      adapter.pairs.emplace(module, read_pair(adapter.file, module));
    } else {
      adapter.unread.push_back(name);
    }
  }
  return adapter;
}

double GgufAdapter::alpha(const Pair& pair) const {
  // To llama.cpp, no alpha means no scale.
  const double stated = file.number(kAlphaKey, 0);
  return stated != 0 ? stated : static_cast<double>(pair.rank());
}

AdapterData read_gguf_adapter(const Path& path, const Checkpoint& model) {
  const auto storage = std::make_shared<Storage>(Storage{GgufAdapter::open(path)});
  const GgufAdapter& stored = storage->adapter;
  const Gguf& file = stored.file;
  if (const std::string own = gguf_architecture(model); file.text("general.architecture") != own) {
    file.refuse("general.architecture", fmt::format("but the model's is {}; {}", own, kCheckBase));
  }
  if (!stored.unread.empty()) {
    fail_input("{}: tensor '{:.200}' would be left unused: it is not part of plain LoRA",
               file.source(), stored.unread.front());
  }
  if (stored.pairs.empty()) fail_input("{} holds no LoRA weights; convert it again", file.source());

  AdapterData adapter{.storage = storage};
  std::map<std::string, GgufAdapter::Pair> remaining = stored.pairs;
  const std::vector<GgufPlace> places = gguf_places(model);
  for (ModuleId id = 0; id < places.size(); ++id) {
    const ModuleSpec& module = model.modules()[id];
    const auto pair = remaining.find(places[id].name);
    if (pair == remaining.end() || !module.is_matrix()) continue;
    adapter.pairs.push_back(storage->resolve(pair->second, id, module, places[id]));
    remaining.erase(pair);
  }
  if (!remaining.empty()) {
    fail_input("{}: tensor '{:.200}{}' would be left unused: the model has no such layer; {}",
               file.source(), remaining.begin()->first, kEndingA, kCheckBase);
  }
  return adapter;
}

}  // namespace graft
