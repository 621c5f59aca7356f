#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "adapters/adapter.h"
#include "adapters/expert_layout.h"
#include "adapters/gguf_adapter.h"
#include "adapters/peft_folder.h"
#include "adapters/vocabulary.h"
#include "platform/error.h"
#include "weights/lazy_module.h"

namespace graft {
namespace {

bool same_values(const StoredTensor& copy, const LazyTensor& base) {
  // An outline has no values.
  if (base.stored != nullptr && base.stored->bytes.empty()) return false;
  const StoredTensor rows = reshaped(copy, base.shape);
  std::vector<float> ours(base.cols());
  std::vector<float> theirs(base.cols());
  for (Index row = 0; row < base.rows(); ++row) {
    rows.decode_rows(row, ours);
    base.decode(row, theirs);
    if (ours != theirs) return false;
  }
  return true;
}

using Names = std::array<std::string, 2>;

Names with_ending(const Names& names, std::string_view ending) {
  return {names[0] + std::string(ending), names[1] + std::string(ending)};
}

// One expert's linear layer, which transformers 4 had as a module.
struct ExpertLayer {
  std::string key;
  Index expert = 0;
  std::size_t slot = 0;
  Index out = 0;
};

std::vector<ExpertLayer> expert_layers(const ModuleSpec& module) {
  std::vector<ExpertLayer> layers;
  if (module.kind != ModuleKind::Experts || module.stored_transposed) return layers;
  const std::string_view bare = bare_name(module.name);
  for (Index expert = 0; expert < module.experts; ++expert) {
    const std::string holder = fmt::format("{}.{}.", bare.substr(0, bare.rfind('.')), expert);
    if (module.role == Role::ExpertDown) {
      layers.push_back({holder + "down_proj", expert, 0, module.out});
    } else {
      layers.push_back({holder + "gate_proj", expert, 0, module.out / 2});
      layers.push_back({holder + "up_proj", expert, 1, module.out / 2});
    }
  }
  return layers;
}

// Fits an adapter's tensors to a model's modules. The config and the tensors must agree both ways:
// where they do not, PEFT runs with part of the adapter missing.
class Resolver {
 public:
  Resolver(const PeftFolder& peft, const ModelWeights& model, FactorStore& store)
      : peft_(peft),
        model_(model),
        store_(store),
        modules_(model.architecture().modules),
        base_(lazy_modules(model)),
        file_(peft.source) {
    modules_.front().in = modules_.back().out = trained_vocabulary();
    for (ModuleId id = 0; id < model.modules().size(); ++id) {
      for (const ExpertLayer& layer : expert_layers(spec(id))) {
        if (stored(layer.key).a) has_expert_layers_ = true;
      }
      if (!layout_) layout_ = layout_by_shape(id);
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
    for (ModuleId id = 0; id < modules_.size(); ++id) {
      if (const auto rows = read_token_rows(id)) replace_rows(adapter, *rows, model_, store_);
    }
    return adapter;
  }

  bool head_follows_embedding() const {
    const ModuleId head = model_.modules().size() - 1;
    return follows_embedding(head) && (is_saved(0) || stored(0).a);
  }

 private:
  const ModuleSpec& spec(ModuleId id) const { return modules_[id]; }
  bool is_end(ModuleId id) const { return id == 0 || id == modules_.size() - 1; }

  const PeftModule& stored(std::string_view key) const {
    const auto found = peft_.modules.find(key);
    return found == peft_.modules.end() ? nothing_ : found->second;
  }

  const PeftModule& stored(ModuleId id) const { return stored(bare_name(spec(id).name)); }

  Names names(ModuleId id) const {
    const std::string& own = spec(id).name;
    if (spec(id).role == Role::Head && stored(id).name.empty()) return {own, own};
    return {own, peft_.trained_name(bare_name(own))};
  }

  Names weight_names(ModuleId id) const {
    return with_ending(names(id), spec(id).is_bare ? "" : ".weight");
  }

  const std::optional<NamedTensor>& stored_bias(ModuleId id) const {
    return spec(id).is_bare ? stored(bare_name(spec(id).bias_name())).weight : stored(id).bias;
  }

  // PEFT saves a resized embedding whole, unless it is told not to. New tokens then show only
  // among those whose rows it trains.
  Index trained_vocabulary() const {
    Index size = model_.spec().vocabulary;
    for (const ModuleId id : {ModuleId{0}, modules_.size() - 1}) {
      for (const auto* copy : {&stored(id).weight, &stored(id).original_weight}) {
        if (*copy && (*copy)->tensor.row_count() > 0) return (*copy)->tensor.row_count();
      }
      for (const Index token : trained_tokens(id)) size = std::max(size, token + 1);
    }
    return size;
  }

  std::span<const Index> trained_tokens(ModuleId id) const {
    if (spec(id).kind != ModuleKind::Embedding && spec(id).role != Role::Head) return {};
    return peft_.config.trained_tokens(names(id), id == 0);
  }

  // A tied head has the embedding's rows, unless it is given other tokens.
  std::optional<ReplacedRows> read_token_rows(ModuleId id) const {
    std::span<const Index> tokens = trained_tokens(id);
    const bool follows = spec(id).role == Role::Head && model_.spec().tied_head &&
                         (tokens.empty() || std::ranges::equal(tokens, trained_tokens(0)));
    if (follows) tokens = trained_tokens(0);
    const std::optional<NamedTensor>& rows = stored(follows && !tokens.empty() ? 0 : id).token_rows;
    if (tokens.empty()) {
      if (rows) refuse_unused(rows->name, "the config's 'trainable_token_indices' has none for it");
      return {};
    }
    if (!rows) refuse_missing(spec(id).name, "trainable_token_indices");
    if (stored(id).a || is_saved(id)) {
      fail_input(
          "{}: '{}' has 'trainable_token_indices' beside LoRA or 'modules_to_save', which PEFT "
          "does not run either",
          file_, spec(id).name);
    }
    const Shape shape = spec(id).weight_shape();
    if (std::ranges::max(tokens) >= shape.front()) {
      fail_input("{}: 'trainable_token_indices' has {}, but '{}' has only {} rows", file_,
                 std::ranges::max(tokens), spec(id).name, shape.front());
    }
    return ReplacedRows{
        id, {tokens.begin(), tokens.end()}, checked(*rows, {std::ssize(tokens), shape.back()}, id)};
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

  // A buffer never trains, and a tensor's own name selects nothing.
  bool is_saved(ModuleId id) const {
    if (spec(id).is_buffer) return false;
    if (spec(id).is_bare) {
      Names holders = names(id);
      for (std::string& name : holders) name.resize(name.rfind('.'));
      return peft_.config.saves(holders);
    }
    return peft_.config.saves(names(id)) ||
           (follows_embedding(id) && stored(id).weight && is_saved(0));
  }

  bool is_targeted(ModuleId id) const {
    const ModuleSpec& module = spec(id);
    if (!module.is_matrix() || module.kind == ModuleKind::Experts) return false;
    // In transformers 4, some of the routers that are now custom were a `Linear`.
    const bool in_all_linear = module.kind == ModuleKind::Linear && module.role != Role::Head &&
                               (!module.is_custom || stored(id).a);
    return peft_.config.targets(names(id), in_all_linear) ||
           (follows_embedding(id) && stored(id).a && is_targeted(0));
  }

  bool is_targeted_parameter(ModuleId id) const {
    const ModuleSpec& module = spec(id);
    const auto refuse = [&](const std::string& tensor) {
      fail_input(
          "{}: the config's 'target_parameters' names '{}', but Graft adapts only experts, routers "
          "and linear layers that way; run this adapter in PEFT",
          file_, tensor);
    };
    if (module.has_bias && peft_.config.targets_parameter(
                               with_ending(names(id), module.is_bare ? "_bias" : ".bias"))) {
      refuse(module.bias_name());
    }
    if (!peft_.config.targets_parameter(weight_names(id))) return false;
    const bool is_plain = module.kind == ModuleKind::Linear && !module.stored_transposed;
    if (!is_plain && module.kind != ModuleKind::Experts) refuse(module.weight_name());
    return true;
  }

  [[noreturn]] void refuse_unused(const std::string& tensor, std::string_view cause) const {
    fail_input("{}: tensor '{:.200}' would be left unused: {}", file_, tensor, cause);
  }

  void refuse_unused() const {
    std::set<std::string, std::less<>> known;
    for (ModuleId id = 0; id < model_.modules().size(); ++id) {
      const ModuleSpec& module = spec(id);
      is_targeted_parameter(id);
      known.emplace(bare_name(module.name));
      if (module.is_bare && stored_bias(id)) known.emplace(bare_name(module.bias_name()));
      if (!has_expert_layers_) continue;
      for (ExpertLayer& layer : expert_layers(module)) {
        const PeftModule& found = stored(layer.key);
        if (found.weight || found.bias) refuse_saved(found.name);
        if (found.a) known.insert(std::move(layer.key));
      }
    }
    peft_.refuse_unread();
    for (const auto& [key, module] : peft_.modules) {
      if (known.contains(key)) continue;
      if (module.a && last_part(key) == "experts") {
        refuse_unused(module.example(), "the config's 'target_parameters' does not name it");
      }
      refuse_unused(module.example(),
                    fmt::format("the text model has no such module; {}", kCheckBase));
    }
  }

  [[noreturn]] void refuse_missing(std::string_view module, std::string_view key) const {
    fail_input("{} lacks tensors for '{}', which is among the config's {}; {}", file_, module, key,
               kCheckBase);
  }

  [[noreturn]] void refuse_saved(std::string_view tensor) const {
    fail_input(
        "{} holds '{:.200}' whole, but Graft applies 'modules_to_save' only to linear layers, "
        "routers, embeddings, norms and convolutions; merge this adapter in PEFT",
        file_, tensor);
  }

  const StoredTensor& checked(const NamedTensor& found, const Shape& shape, ModuleId id) const {
    if (is_quantized(found.tensor.type)) {
      fail_input("{}: tensor '{}' is {}; save the adapter in F32, F16 or BF16", file_, found.name,
                 dtype_name(found.tensor.type));
    }
    if (found.tensor.shape == shape) return found.tensor;
    fail_input("{}: tensor '{}' has shape {}, but the model needs {}; {}{}", file_, found.name,
               format_shape(found.tensor.shape), format_shape(shape), kCheckBase,
               is_end(id) ? ", and save added tokens with save_embedding_layers=True" : "");
  }

  // The rank of a pair that holds so many experts' factors.
  Index checked_rank(const PeftModule& found, const Names& names, Index experts = 1) const {
    const Index rank = peft_.config.rank(names);
    if (const Index rows = found.a->tensor.shape[0]; rows != rank * experts) {
      fail_input("{}: tensor '{}' has rank {}, but the config's 'r' and 'rank_pattern' give it {}",
                 file_, found.a->name, static_cast<double>(rows) / static_cast<double>(experts),
                 rank);
    }
    return rank;
  }

  std::optional<LoraPair> read_pair(ModuleId id) const {
    const PeftModule& found = stored(id);
    const ModuleSpec& module = spec(id);
    if (std::optional<LoraPair> joined = read_expert_layers(id)) {
      if (found.a) refuse_unused(found.a->name, "each of its experts has a pair of its own too");
      return joined;
    }
    const bool as_parameter = is_targeted_parameter(id);
    if (!as_parameter && !is_targeted(id)) {
      if (found.a) refuse_unused(found.a->name, "the config does not target its module");
      return {};
    }
    if (!found.a)
      refuse_missing(module.name, as_parameter ? "target_parameters" : "target_modules");
    const Names own = as_parameter ? weight_names(id) : names(id);
    const double alpha = peft_.config.alpha(own);
    if (module.kind != ModuleKind::Experts) {
      const Index rank = checked_rank(found, own);
      return LoraPair{id, checked(*found.a, {rank, module.in}, id),
                      checked(*found.b, {module.out, rank}, id), alpha};
    }
    const FactorLayout layout = layout_ ? *layout_ : layout_by_version(id);
    const auto shapes = peft_shapes(module, checked_rank(found, own, module.experts), layout);
    const auto [a, b] =
        from_peft_layout(checked(*found.a, shapes.first, id), checked(*found.b, shapes.second, id),
                         module.experts, layout, store_);
    return LoraPair{id, a, b, alpha};
  }

  // One release wrote the whole file, so any layer that is not square shows the layout of all.
  std::optional<FactorLayout> layout_by_shape(ModuleId id) const {
    const ModuleSpec& module = spec(id);
    if (module.kind != ModuleKind::Experts || module.in == module.out || !stored(id).a) return {};
    return stored(id).a->tensor.shape[1] == module.out ? FactorLayout::Crossed
                                                       : FactorLayout::Straight;
  }

  FactorLayout layout_by_version(ModuleId id) const {
    const std::string& version = peft_.config.version;
    if (const auto layout = layout_of_version(version, spec(id), model_.architecture())) {
      return *layout;
    }
    fail_input(
        "{}: the factors of '{}' fit both of PEFT's layouts, and the config's 'peft_version', "
        "'{:.100}', does not tell which; set it to the release that works like the one used",
        file_, spec(id).name, version);
  }

  std::optional<LoraPair> read_expert_layers(ModuleId id) const {
    if (!has_expert_layers_) return {};
    const auto divisor = [&](Index rank) {
      return peft_.config.rslora ? std::sqrt(rank) : static_cast<double>(rank);
    };
    std::vector<PairPart> parts;
    const std::string& own = spec(id).name;
    for (const ExpertLayer& layer : expert_layers(spec(id))) {
      const PeftModule& found = stored(layer.key);
      const Names names = {own.substr(0, own.size() - bare_name(own).size()) + layer.key,
                           peft_.trained_name(layer.key)};
      if (!peft_.config.targets(names, true)) {
        if (found.a) refuse_unused(found.a->name, "the config does not target its module");
        continue;
      }
      if (!found.a) refuse_missing(names[1], "target_modules");
      const Index rank = checked_rank(found, names);
      parts.push_back({layer.expert, layer.slot, static_cast<Index>(layer.slot) * layer.out,
                       checked(*found.a, {rank, spec(id).in}, id),
                       checked(*found.b, {layer.out, rank}, id),
                       peft_.config.alpha(names) / divisor(rank)});
    }
    if (parts.empty()) return {};
    const JoinedPair joined = join_parts(parts, spec(id), store_);
    return LoraPair{id, joined.a, joined.b, joined.scale * divisor(joined.b.shape.back())};
  }

  std::optional<StoredTensor> read_bias(ModuleId id) const {
    const std::optional<NamedTensor>& bias = stored_bias(id);
    if (!bias) return {};
    if (!spec(id).has_bias) refuse_unused(bias->name, "its module has no bias in this model");
    return checked(*bias, spec(id).bias_shape(), id);
  }

  SavedModule read_trained_module(ModuleId id) const {
    const PeftModule& found = stored(id);
    if (spec(id).is_bare) refuse_saved(spec(id).name);
    if (!found.weight || (spec(id).has_bias && !found.bias)) {
      refuse_missing(spec(id).name, "modules_to_save");
    }
    return {id, checked(*found.weight, spec(id).weight_shape(), id), read_bias(id), true};
  }

  const std::optional<NamedTensor>& own_base_weight(ModuleId id) const {
    return is_saved(id) || !stored(id).weight ? stored(id).original_weight : stored(id).weight;
  }

  // PEFT loads a copy into the base model, so a copy of either tied weight changes both. The
  // head's is loaded last.
  const std::optional<NamedTensor>& base_weight(ModuleId id) const {
    const ModuleId head = model_.modules().size() - 1;
    if (!model_.spec().tied_head || !is_end(id)) return own_base_weight(id);
    return own_base_weight(own_base_weight(head) ? head : 0);
  }

  // A copy that equals the base's tensor is dropped, so that it costs no memory.
  SavedModule read_base_copies(ModuleId id) const {
    const LazyModule& base = base_[id];
    SavedModule saved{.module = id, .bias = read_bias(id)};
    const bool resized = is_end(id) && spec(0).in != model_.spec().vocabulary;
    if (const std::optional<NamedTensor>& copy = base_weight(id)) {
      if (spec(id).kind == ModuleKind::Experts) refuse_saved(spec(id).name);
      const StoredTensor& weight = checked(*copy, spec(id).weight_shape(), id);
      if (resized || !same_values(weight, base.weight)) saved.weight = weight;
    } else if (resized) {
      saved.weight = resized_rows(model_, id, spec(0).in, store_);
    }
    saved.trained = peft_.config.trains_biases && saved.bias && !saved.weight;
    if (saved.bias && !saved.trained && same_values(*saved.bias, *base.bias)) saved.bias.reset();
    return saved;
  }

  const PeftFolder& peft_;
  const ModelWeights& model_;
  FactorStore& store_;
  /// With the adapter's vocabulary.
  std::vector<ModuleSpec> modules_;
  const std::vector<LazyModule> base_;
  const std::string file_;
  const PeftModule nothing_{};
  /// It was trained where each expert's layers were modules.
  bool has_expert_layers_ = false;
  std::optional<FactorLayout> layout_;
};

}  // namespace

AdapterData read_adapter(const Path& path, const ModelWeights& model, Reporter& reporter) {
  if (is_gguf_file(path)) return read_gguf_adapter(path, model);
  return resolve_adapter(PeftFolder::open(path, reporter), model, reporter);
}

AdapterData resolve_adapter(const PeftFolder& peft, const ModelWeights& model, Reporter& reporter) {
  const auto store = std::make_shared<FactorStore>(peft.storage);
  const Resolver resolver(peft, model, *store);
  AdapterData adapter = resolver.resolve();
  adapter.storage = store;
  // For its refusal of a model that cannot be resized.
  model_for(&adapter, model);
  if (resolver.head_follows_embedding()) {
    reporter.warning(fmt::format(
        "{}: 'ensure_weight_tying' is applied as saved, but further training in Graft lets the "
        "head and the embedding differ",
        peft.source));
  }
  return adapter;
}

}  // namespace graft
