#include "weights/identity.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/hash.h"
#include "platform/arithmetic.h"
#include "platform/error.h"
#include "platform/mappings.h"
#include "weights/identity_text.h"

namespace graft {
namespace {

// GGUF's converter drops the rows that pad some models' embeddings.
constexpr Index kMaxPaddingRows = 1024;

// One part of the weights in two models.
struct SamplePair {
  SampledPart part;
  const ModuleSpec* module = nullptr;
  WeightSample left, right;

  bool is_matrix() const { return module->is_matrix() && !part.is_bias; }
  bool agrees_in(DType type) const {
    const auto place = static_cast<std::size_t>(type);
    return left.hashes.at(place) == right.hashes.at(place);
  }
  bool is_quantized_alike() const { return is_quantized(left.type) && left.type == right.type; }

  // The distance between the two, as a multiple of what rounding explains. `fraction` of the values
  // may have been rounded differently, and each may be off by `offset` whatever its size.
  double excess(double fraction, double offset) const {
    double distance = 0;
    for (std::size_t i = 0; i < left.sums.size(); ++i) {
      const double gap = static_cast<double>(left.step) * left.sums[i] -
                         static_cast<double>(right.step) * right.sums[i];
      distance += gap * gap;
    }
    double noise = static_cast<double>(part.values) * offset * offset;
    for (const WeightSample& side : {left, right}) {
      noise += fraction * std::pow((rounding_error(side.type) + offset) * side.size, 2) +
               std::pow(2.0 * side.step, 2);
    }
    return std::sqrt(distance / noise);
  }
};

// Finds the modules whose weights differ by more than a change of type explains.
class Comparison {
 public:
  Comparison(std::vector<SamplePair> pairs, const ModelSpec& spec) : pairs_(std::move(pairs)) {
    for (const SamplePair& pair : pairs_) {
      if (!pair.is_matrix()) continue;
      if (pair.left.type == DType::BF16 && pair.right.type == DType::BF16 && pair.left.size > 0) {
        shares_bf16_ = true;
      }
      if (pair.is_quantized_alike() && !pair.part.per_token) {
        votes_[pair.left.type] += pair.agrees_in(DType::F32) ? 1 : -1;
      }
    }
    for (const SamplePair& pair : pairs_) judge(pair, spec);
    for (auto& [role, group] : by_role_) judge_together(group);
    judge_together(matrices_);
  }

  const std::map<ModuleId, const ModuleSpec*>& changed() const { return changed_; }

 private:
  // The estimate of a distance has 17 degrees of freedom. It is over twice the truth once in 10^7
  // times, and an importance matrix can double one tensor's error.
  static constexpr double kLimitOfOne = 4;
  // On the median of many tensors, which is known far better.
  static constexpr double kLimitOfMany = 1.4;
  // Machines that quantise alike can still round a few blocks differently.
  static constexpr double kStrayValues = 8 * SampledPart::kTile;

  using Group = std::vector<std::pair<double, const SamplePair*>>;

  void mark(const SamplePair& pair) { changed_[pair.part.module] = pair.module; }

  // Whether one side must be the other, rounded. F16 and BF16 may both come from an F32 original,
  // but then no matrix of theirs is the same.
  bool must_round_alike(DType left, DType right) const {
    if (is_quantized(left) || is_quantized(right)) return false;
    return left == right || left == DType::F32 || right == DType::F32 || shares_bf16_;
  }

  // Whether most of the layers' matrices of this type are the same, bit for bit.
  bool has_same_quantizer(const SamplePair& pair) const {
    if (!pair.is_quantized_alike()) return false;
    if (const auto own = votes_.find(pair.left.type); own != votes_.end()) return own->second > 0;
    return !votes_.empty() &&
           std::ranges::all_of(votes_, [](const auto& vote) { return vote.second > 0; });
  }

  void judge(const SamplePair& pair, const ModelSpec& spec) {
    if (pair.agrees_in(DType::F32)) return;
    // GGUF's converter computes with these, at worst in F16.
    const bool computed = pair.module->role == Role::DeltaDecayLog ||
                          (pair.module->kind == ModuleKind::Norm && spec.norm.offset != 0);
    if (!computed && must_round_alike(pair.left.type, pair.right.type) &&
        !pair.agrees_in(std::max(pair.left.type, pair.right.type))) {
      return mark(pair);
    }
    const double offset = computed ? 0x1p-12 : 0x1p-25;
    const double strays = std::min(1.0, kStrayValues / static_cast<double>(pair.part.values));
    if (pair.excess(has_same_quantizer(pair) ? strays : 1, offset) > kLimitOfOne) mark(pair);
    if (!pair.is_matrix()) return;
    matrices_.emplace_back(pair.excess(1, offset), &pair);
    by_role_[pair.module->role].push_back(matrices_.back());
  }

  void judge_together(Group& group) {
    if (group.size() < 4) return;
    std::ranges::sort(group, {}, &Group::value_type::first);
    // Five standard deviations of the median.
    const double limit = kLimitOfMany * (1 + 1.1 / std::sqrt(group.size()));
    if (group[(group.size() - 1) / 2].first <= limit) return;
    for (const auto& [excess, pair] : group) {
      if (excess > limit) mark(*pair);
    }
  }

  std::vector<SamplePair> pairs_;
  bool shares_bf16_ = false;
  std::map<DType, int> votes_;
  Group matrices_;
  std::map<Role, Group> by_role_;
  std::map<ModuleId, const ModuleSpec*> changed_;
};

}  // namespace

std::string model_identity(const ModelWeights& model) {
  std::call_once(model.identity_->once, [&] {
    model.identity_->text = identity_text(model.spec().vocabulary, sample_weights(model));
  });
  model.check_unchanged();
  return model.identity_->text;
}

std::optional<std::string> identity_mismatch(std::string_view identity, const ModelWeights& model) {
  const Identity theirs = parse_identity(identity);
  if (std::abs(theirs.vocabulary - model.spec().vocabulary) > kMaxPaddingRows) {
    return fmt::format("its vocabulary has {} tokens, not {}", model.spec().vocabulary,
                       theirs.vocabulary);
  }
  const Identity ours = parse_identity(model_identity(model));
  std::vector<SamplePair> pairs;
  for (const SampledPart& part : sampled_parts(model)) {
    const auto found = theirs.samples.find(part.key);
    if (found != theirs.samples.end()) {
      pairs.push_back(
          {part, &model.modules()[part.module], found->second, ours.samples.at(part.key)});
    } else if (!part.per_token || theirs.vocabulary == ours.vocabulary) {
      return "it has other layers, or layers of other sizes";
    }
  }
  const Comparison comparison(std::move(pairs), model.spec());
  const auto& changed = comparison.changed();
  if (changed.empty()) return {};
  const std::string& first = changed.begin()->second->name;
  if (changed.size() == 1) return fmt::format("the weights of '{}' differ", first);
  return fmt::format("the weights of {} modules differ, such as '{}'", changed.size(), first);
}

std::string weights_digest(const ModelWeights& model) {
  constexpr Index kMaxReadBytes = Index{2} << 30;
  constexpr std::size_t kPieceBytes = 1 << 20;
  const Index stride = ceil_div(model.weight_bytes(), kMaxReadBytes);
  std::uint64_t hash = hash_text(model_identity(model), model.fingerprint());
  Index pieces = 0;
  for (ModuleId id = 0; id < model.modules().size() - (model.spec().tied_head ? 1 : 0); ++id) {
    for (const StoredTensor& tensor : model.tensors(id).weights()) {
      for (std::span<const std::byte> rest = tensor.bytes; !rest.empty();) {
        const auto piece = rest.first(std::min(kPieceBytes, rest.size()));
        rest = rest.subspan(piece.size());
        if (pieces++ % stride == 0) hash = hash_bytes(piece, hash);
        release_mapped_pages(piece);
      }
    }
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace graft
