#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "checkpoint/lazy_module.h"
#include "lora/adapter.h"
#include "lora/gguf_adapter.h"
#include "lora/peft_folder.h"

namespace graft {
namespace {

constexpr std::string_view kCheckBase = "check that this is the model it was trained on";

bool same_values(const StoredTensor& copy, const LazyTensor& base) {
  std::vector<float> ours(base.cols());
  std::vector<float> theirs(base.cols());
  for (Index row = 0; row < base.rows(); ++row) {
    copy.decode_rows(row, ours);
    base.decode(row, theirs);
    if (ours != theirs) return false;
  }
  return true;
}

// Fits an adapter's tensors to a model's modules. The config and the tensors must agree both ways:
// where they do not, PEFT runs with part of the adapter missing.
class Resolver {
 public:
  Resolver(const PeftFolder& peft, const Checkpoint& model, const Path& folder)
      : peft_(peft),
        model_(model),
        base_(lazy_modules(model)),
        file_((folder / kAdapterWeightsFile).string()) {
    for (const auto& [bare, module] : peft.modules) {
      if (bare == model.modules().back().name) continue;
      trained_prefix_ = module.name.substr(0, module.name.size() - bare.size());
    }
  }

  AdapterData resolve() const {
    refuse_unused();
    AdapterData adapter{.rslora = peft_.config.rslora, .dropout = peft_.config.dropout};
    for (ModuleId id = 0; id < model_.modules().size(); ++id) {
      if (std::optional<LoraPair> pair = read_pair(id)) adapter.pairs.push_back(*pair);
      SavedModule saved = is_saved(id) ? read_trained_module(id) : read_base_copies(id);
      if (saved.weight || saved.bias) adapter.saved.push_back(std::move(saved));
    }
    if (adapter.pairs.empty()) fail_input("{} holds no LoRA weights; save it again", file_);
    check_tie(adapter.pairs.front(), adapter.pairs.back());
    return adapter;
  }

  bool head_follows_embedding() const {
    const ModuleId head = model_.modules().size() - 1;
    return follows_embedding(head) && (is_saved(0) || stored(0).a);
  }

 private:
  const ModuleSpec& spec(ModuleId id) const { return model_.modules()[id]; }

  const PeftModule& stored(ModuleId id) const {
    const auto found = peft_.modules.find(bare_name(spec(id).name));
    return found == peft_.modules.end() ? nothing_ : found->second;
  }

  std::array<std::string, 2> names(ModuleId id) const {
    const std::string& own = spec(id).name;
    if (!stored(id).name.empty()) return {own, stored(id).name};
    return {own, spec(id).role == Role::Head ? own : trained_prefix_ + std::string(bare_name(own))};
  }

  // With `ensure_weight_tying`, PEFT saves the head's tensors but lists only the embedding.
  bool follows_embedding(ModuleId id) const {
    return peft_.config.keeps_tie && model_.spec().tied_head && spec(id).role == Role::Head;
  }

  // PEFT loads both pairs into the same memory, so one of two that differ would be lost there.
  void check_tie(const LoraPair& first, const LoraPair& last) const {
    if (first.module != 0 || !follows_embedding(last.module)) return;
    if (mirror_each_other(first, last)) return;
    fail_input(
        "{}: the head's factors differ from the embedding's, though the config has "
        "'ensure_weight_tying'; set that to false and list both in 'target_modules'",
        file_);
  }

  bool is_saved(ModuleId id) const {
    return peft_.config.saves(names(id)) ||
           (follows_embedding(id) && stored(id).weight && is_saved(0));
  }

  bool is_targeted(ModuleId id) const {
    const ModuleSpec& module = spec(id);
    if (!module.is_matrix()) return false;
    const bool in_all_linear = module.kind == ModuleKind::Linear && module.role != Role::Head;
    return peft_.config.targets(names(id), in_all_linear) ||
           (follows_embedding(id) && stored(id).a && is_targeted(0));
  }

  [[noreturn]] void refuse_unused(const std::string& tensor, std::string_view cause) const {
    fail_input("{}: tensor '{:.200}' would be left unused: {}", file_, tensor, cause);
  }

  void refuse_unused() const {
    if (!peft_.unread.empty()) refuse_unused(peft_.unread.front(), "it is not part of plain LoRA");
    std::set<std::string_view> known;
    for (const ModuleSpec& module : model_.modules()) known.insert(bare_name(module.name));
    for (const auto& [bare, module] : peft_.modules) {
      if (known.contains(bare)) continue;
      refuse_unused(module.example(),
                    fmt::format("the text model has no such module; {}", kCheckBase));
    }
  }

  [[noreturn]] void refuse_missing(ModuleId id, std::string_view key) const {
    fail_input("{} lacks tensors for '{}', which is among the config's {}; {}", file_,
               spec(id).name, key, kCheckBase);
  }

  const StoredTensor& checked(const NamedTensor& found, const Shape& shape, ModuleId id) const {
    if (is_quantized(found.tensor.type)) {
      fail_input("{}: tensor '{}' is {}; save the adapter in F32, F16 or BF16", file_, found.name,
                 dtype_name(found.tensor.type));
    }
    if (found.tensor.shape == shape) return found.tensor;
    const bool has_vocabulary = spec(id).role == Role::Embedding || spec(id).role == Role::Head;
    fail_input("{}: tensor '{}' has shape {}, but the model needs {}; {}{}", file_, found.name,
               format_shape(found.tensor.shape), format_shape(shape), kCheckBase,
               has_vocabulary ? ", resized for any added tokens" : "");
  }

  std::optional<LoraPair> read_pair(ModuleId id) const {
    const PeftModule& found = stored(id);
    if (!is_targeted(id)) {
      if (found.a) refuse_unused(found.a->name, "the config does not target its module");
      return {};
    }
    if (!found.a) refuse_missing(id, "target_modules");
    const Index rank = peft_.config.rank(names(id));
    if (found.a->tensor.shape[0] != rank) {
      fail_input("{}: tensor '{}' has rank {}, but the config's 'r' and 'rank_pattern' give it {}",
                 file_, found.a->name, found.a->tensor.shape[0], rank);
    }
    return LoraPair{id, checked(*found.a, {rank, spec(id).in}, id),
                    checked(*found.b, {spec(id).out, rank}, id), peft_.config.alpha(names(id))};
  }

  std::optional<StoredTensor> read_bias(ModuleId id) const {
    const std::optional<NamedTensor>& bias = stored(id).bias;
    if (!bias) return {};
    if (!spec(id).has_bias) refuse_unused(bias->name, "its module has no bias in this model");
    return checked(*bias, {spec(id).out}, id);
  }

  SavedModule read_trained_module(ModuleId id) const {
    const PeftModule& found = stored(id);
    if (!found.weight || (spec(id).has_bias && !found.bias)) refuse_missing(id, "modules_to_save");
    return {id, checked(*found.weight, spec(id).weight_shape(), id), read_bias(id), true};
  }

  const std::optional<NamedTensor>& own_base_weight(ModuleId id) const {
    return is_saved(id) || !stored(id).weight ? stored(id).original_weight : stored(id).weight;
  }

  // PEFT loads a copy into the base model, so a copy of either tied weight changes both. The
  // head's is loaded last.
  const std::optional<NamedTensor>& base_weight(ModuleId id) const {
    const ModuleId head = model_.modules().size() - 1;
    if (!model_.spec().tied_head || (id != 0 && id != head)) return own_base_weight(id);
    return own_base_weight(own_base_weight(head) ? head : 0);
  }

  // A copy that equals the base's tensor is dropped, so that it costs no memory.
  SavedModule read_base_copies(ModuleId id) const {
    const LazyModule& base = base_[id];
    SavedModule saved{.module = id, .bias = read_bias(id)};
    if (const std::optional<NamedTensor>& copy = base_weight(id)) {
      const StoredTensor& weight = checked(*copy, base.weight.shape, id);
      if (!same_values(weight, base.weight)) saved.weight = weight;
    }
    saved.trained = peft_.config.trains_biases && saved.bias && !saved.weight;
    if (saved.bias && !saved.trained && same_values(*saved.bias, *base.bias)) saved.bias.reset();
    return saved;
  }

  const PeftFolder& peft_;
  const Checkpoint& model_;
  const std::vector<LazyModule> base_;
  const std::string file_;
  const PeftModule nothing_{};
  /// What the body's modules began with in the model that the adapter was trained on.
  std::string trained_prefix_;
};

}  // namespace

AdapterData read_adapter(const Path& path, const Checkpoint& model, Reporter& reporter) {
  if (is_gguf_file(path)) return read_gguf_adapter(path, model);
  const auto peft = std::make_shared<const PeftFolder>(PeftFolder::open(path, reporter));
  const Resolver resolver(*peft, model, path);
  AdapterData adapter = resolver.resolve();
  adapter.storage = peft;
  if (resolver.head_follows_embedding()) {
    reporter.warning(fmt::format(
        "{}: 'ensure_weight_tying' is applied as saved, but further training in Graft lets the "
        "head and the embedding differ",
        path.string()));
  }
  return adapter;
}

}  // namespace graft
