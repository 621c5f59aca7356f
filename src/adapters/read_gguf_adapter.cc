#include <algorithm>
#include <cmath>
#include <set>

#include "adapters/factors.h"
#include "adapters/gguf_adapter.h"
#include "platform/error.h"
#include "weights/gguf_view.h"

namespace graft {
namespace {

constexpr std::string_view kEndingA = ".weight.lora_a";
constexpr std::string_view kEndingB = ".weight.lora_b";
constexpr const char* kAlphaKey = "adapter.lora.alpha";

bool holds_adapter(const Gguf& file) { return file.text("general.type", "") == "adapter"; }

void check_kind(const Gguf& file) {
  if (!holds_adapter(file)) {
    fail_input(
        "{} is not an adapter: its 'general.type' is '{:.100}'; if it is a model, give it as MODEL",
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
  const std::size_t axes = pair.a.shape.size();
  if ((axes != 2 && axes != 3) || pair.b.shape.size() != axes || pair.rank() < 1 ||
      pair.rank() > kMaxLoraRank) {
    fail_input(
        "{}: tensor '{:.200}' has shape {} and its partner {}, which make no LoRA pair of a "
        "rank from 1 to {}",
        file.source(), a, format_shape(pair.a.shape), format_shape(pair.b.shape), kMaxLoraRank);
  }
  return pair;
}

// Takes each module's pairs out of a file, whichever way that cuts or joins the module.
class GgufResolver {
 public:
  GgufResolver(const GgufAdapter& adapter, FactorStore& store) : adapter_(adapter), store_(store) {
    for (const auto& entry : adapter.pairs) unused_.insert(entry.first);
  }

  std::optional<LoraPair> resolve(ModuleId id, const ModuleSpec& module, const GgufPlace& place) {
    std::vector<PairPart> parts;
    // A linear layer that is cut head by head has no pairs for its pieces.
    if (place.groups == module.experts) {
      for (const GgufPiece& piece : place.pieces) add_piece(module, piece, parts);
    }
    if (place.groups > 0 && place.pieces.size() > 1) {
      add_piece(module, {place.name, 0, module.out}, parts);
    }
    if (place.joint) add_joint(module, *place.joint, parts);
    if (parts.empty()) return {};
    const bool is_whole =
        parts.size() == 1 && parts[0].b.shape == shape_of_b(module, parts[0].b.shape.back());
    const JoinedPair pair = is_whole ? JoinedPair{parts[0].a, parts[0].b, parts[0].scale}
                                     : join_parts(parts, module, store_);
    return LoraPair{id, ordered(pair.a, lora_a_form(place.form)),
                    ordered(pair.b, lora_b_form(place.form)),
                    static_cast<float>(pair.scale * static_cast<double>(pair.b.shape.back()))};
  }

  const std::set<std::string>& unused() const { return unused_; }

 private:
  // In floats, with A as [rank, in].
  std::optional<GgufAdapter::Pair> take(const std::string& name, ModuleSpec module, Index out) {
    const auto found = adapter_.pairs.find(name);
    if (found == adapter_.pairs.end()) return {};
    unused_.erase(name);
    const auto& [a, b] = found->second;
    const Index rank = found->second.rank();
    const bool is_embedding = module.kind == ModuleKind::Embedding;
    module.out = out;
    check(a, is_embedding ? Shape{module.in, rank} : shape_of_a(module, rank), name, kEndingA);
    check(b, shape_of_b(module, rank), name, kEndingB);
    return GgufAdapter::Pair{
        is_embedding ? store_.keep(LazyTensor::of(a).transposed()) : in_floats(a), in_floats(b)};
  }

  void add_piece(const ModuleSpec& module, const GgufPiece& piece, std::vector<PairPart>& parts) {
    const std::optional<GgufAdapter::Pair> pair = take(piece.name, module, piece.count);
    if (!pair) return;
    const Index rank = pair->rank();
    const Index experts = std::max<Index>(module.experts, 1);
    // The pieces of one pair have the same A, and need no more rank than it had.
    const bool continues =
        !parts.empty() && piece.first > parts.back().first && same_values(pair->a, last_a_);
    const std::size_t slot = parts.empty() ? 0 : parts.back().slot + (continues ? 0 : 1);
    for (Index expert = 0; expert < experts; ++expert) {
      parts.push_back({expert, slot, piece.first, pair->a.row_range(expert * rank, rank),
                       pair->b.row_range(expert * piece.count, piece.count), scale(*pair)});
    }
    last_a_ = pair->a;
  }

  // Leaves out the ranks that serve only the other module.
  void add_joint(const ModuleSpec& module, const GgufJoint& joint, std::vector<PairPart>& parts) {
    const std::optional<GgufAdapter::Pair> pair = take(joint.name, module, joint.rows);
    if (!pair) return;
    const Index rank = pair->rank();
    const std::vector<float> b = pair->b.to_f32();
    const auto serves = [&](Index column, Index first, Index rows) {
      for (Index row = first; row < first + rows; ++row) {
        if (b[row * rank + column] != 0) return true;
      }
      return false;
    };
    std::vector<Index> kept;
    for (Index k = 0; k < rank; ++k) {
      if (serves(k, joint.first, module.out) || !serves(k, 0, joint.rows)) kept.push_back(k);
    }
    if (kept.empty()) return;
    const Index count = std::ssize(kept);
    const std::span<float> own_b = store_.zeros(module.out * count);
    for (Index i = 0; i < std::ssize(own_b); ++i) {
      own_b[i] = b[(joint.first + i / count) * rank + kept[i % count]];
    }
    const StoredTensor own_a = store_.keep(
        LazyTensor::of(pair->a).with_rows({count, module.in}, [&](Index k) { return kept[k]; }));
    parts.push_back({0, parts.empty() ? 0 : parts.back().slot + 1, 0, own_a,
                     StoredTensor::of(own_b, {module.out, count}), scale(*pair)});
  }

  double scale(const GgufAdapter::Pair& pair) const {
    return adapter_.alpha(pair) / static_cast<double>(pair.rank());
  }

  StoredTensor in_floats(const StoredTensor& tensor) {
    return is_quantized(tensor.type) ? store_.keep(LazyTensor::of(tensor)) : tensor;
  }

  StoredTensor ordered(const StoredTensor& factor, const StoredForm& form) {
    if (!form.outputs && !form.inputs) return factor;
    return store_.keep(in_model_order(LazyTensor::of(factor), form));
  }

  void check(const StoredTensor& tensor, const Shape& shape, const std::string& name,
             std::string_view ending) const {
    if (tensor.shape == shape) return;
    fail_input("{}: tensor '{}{}' has shape {}, but the model needs {}; {}", adapter_.file.source(),
               name, ending, format_shape(tensor.shape), format_shape(shape), kCheckBase);
  }

  const GgufAdapter& adapter_;
  FactorStore& store_;
  std::set<std::string> unused_;
  StoredTensor last_a_;
};

}  // namespace

bool is_gguf_adapter(const Path& path) {
  return is_gguf_file(path) && holds_adapter(Gguf::open(path));
}

GgufAdapter GgufAdapter::open(const Path& path) {
  GgufAdapter adapter{Gguf::open(path, FileAccess::Copy)};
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

AdapterData read_gguf_adapter(const Path& path, const ModelWeights& model) {
  const auto opened = std::make_shared<const GgufAdapter>(GgufAdapter::open(path));
  const GgufAdapter& stored = *opened;
  const Gguf& file = stored.file;
  if (const std::string own = gguf_architecture(model); file.text("general.architecture") != own) {
    file.refuse("general.architecture", fmt::format("but the model's is {}; {}", own, kCheckBase));
  }
  if (!stored.unread.empty()) {
    fail_input("{}: tensor '{:.200}' would be left unused: it is not part of plain LoRA",
               file.source(), stored.unread.front());
  }
  if (stored.pairs.empty()) fail_input("{} holds no LoRA weights; convert it again", file.source());

  const auto store = std::make_shared<FactorStore>(opened);
  AdapterData adapter{.storage = store};
  GgufResolver resolver(stored, *store);
  const std::vector<GgufPlace> own = gguf_places(model);
  // The adapter may have been made for another file of this model.
  const std::vector<GgufPlace> usual = gguf_places(model.architecture());
  for (ModuleId id = 0; id < own.size(); ++id) {
    const ModuleSpec& module = model.modules()[id];
    if (!module.is_matrix()) continue;
    std::optional<LoraPair> pair = resolver.resolve(id, module, own[id]);
    if (!pair) pair = resolver.resolve(id, module, usual[id]);
    if (pair) adapter.pairs.push_back(*pair);
  }
  if (!resolver.unused().empty()) {
    fail_input("{}: tensor '{:.200}{}' would be left unused: the model has no such layer; {}",
               file.source(), *resolver.unused().begin(), kEndingA, kCheckBase);
  }
  return adapter;
}

}  // namespace graft
