#include "adapters/adapter.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "adapters/factors.h"
#include "adapters/targets.h"
#include "base/hash.h"
#include "base/random.h"
#include "base/units.h"
#include "base/utf8.h"
#include "platform/error.h"
#include "platform/machine.h"
#include "tensor/buffer.h"

namespace graft {
namespace {

constexpr std::size_t kMaxNameBytes = 256;

// Box and Muller's method.
double standard_normal(Random& random) {
  const double radius = std::sqrt(-2 * std::log(1 - random.uniform()));
  return radius * std::cos(2 * std::numbers::pi * random.uniform());
}

// One factor stays zero. Keyed by name, a module's values do not depend on the other targets.
void draw(const ModuleSpec& module, std::uint64_t seed, std::span<float> a, std::span<float> b) {
  Random random(derive_key(seed, hash_text(bare_name(module.name))));
  if (module.kind == ModuleKind::Embedding) {
    for (float& value : b) value = static_cast<float>(standard_normal(random));
  } else {
    const double bound = 1 / std::sqrt(module.in);
    for (float& value : a) value = static_cast<float>((2 * random.uniform() - 1) * bound);
  }
}

bool is_transpose(const StoredTensor& left, const StoredTensor& right) {
  const Index rows = left.shape[0];
  const Index cols = left.shape[1];
  if (right.shape != Shape{cols, rows}) return false;
  const std::vector<float> across = left.to_f32();
  const std::vector<float> down = right.to_f32();
  for (Index i = 0; i < rows * cols; ++i) {
    if (across[i] != down[i % cols * rows + i / cols]) return false;
  }
  return true;
}

}  // namespace

bool is_adapter_name(std::string_view name) {
  const auto is_control = [](unsigned char byte) { return byte < ' ' || byte == 0x7f; };
  return !name.empty() && name.size() <= kMaxNameBytes && utf8::is_valid(name) &&
         std::ranges::none_of(name, is_control);
}

void check_adapter_name(std::string_view name) {
  if (is_adapter_name(name)) return;
  fail_input("an adapter's name must be 1 to {} bytes of text without control characters",
             kMaxNameBytes);
}

bool mirror_each_other(const LoraPair& embedding, const LoraPair& head) {
  return is_transpose(embedding.a, head.b) && is_transpose(embedding.b, head.a);
}

void check_finite(std::span<const float> values, const ModuleSpec& module) {
  if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return;
  fail_input("the adapter's values for '{}' are not all finite; use an earlier checkpoint",
             module.name);
}

float AdapterData::scale(const LoraPair& pair) const {
  const auto rank = static_cast<double>(pair.rank());
  return static_cast<float>(pair.alpha / (rslora ? std::sqrt(rank) : rank));
}

void check_dropout(const AdapterData& adapter, const ModelWeights& model, double dropout) {
  for (const LoraPair& pair : adapter.pairs) {
    const ModuleSpec& module = model.modules()[pair.module];
    if (dropout == 0 || !is_parameter(module)) continue;
    fail_input(
        "@dropout does not go with LoRA on '{}': PEFT adapts it through 'target_parameters', "
        "which has no dropout; leave out one of the two",
        module.name);
  }
}

AdapterData outline_adapter(const ModelWeights& model, const NewAdapter& settings) {
  const Index rank = settings.rank;
  if (rank < 1 || rank > kMaxLoraRank) {
    fail_input("the rank is {}, but must be from 1 to {}", rank, kMaxLoraRank);
  }
  AdapterData adapter{.rslora = settings.rslora};
  for (const ModuleId id : find_targets(model.modules(), settings.targets)) {
    const ModuleSpec& module = model.modules()[id];
    adapter.pairs.push_back({id,
                             {DType::F32, shape_of_a(module, rank)},
                             {DType::F32, shape_of_b(module, rank)},
                             settings.alpha});
  }
  return adapter;
}

AdapterData make_adapter(const ModelWeights& model, const NewAdapter& settings) {
  AdapterData adapter = outline_adapter(model, settings);
  Index values = 0;
  for (const LoraPair& pair : adapter.pairs) {
    values += element_count(pair.a.shape) + element_count(pair.b.shape);
  }
  const Index bytes = storage_bytes(DType::F32, values);
  if (const Index available = available_memory(); bytes > available) {
    fail_input("an adapter of rank {} takes {} of memory, and {} is free; choose a lower rank",
               settings.rank, format_bytes(bytes), format_bytes(available));
  }

  const Buffer buffer = allocate_host(bytes);
  std::span<float> rest(reinterpret_cast<float*>(buffer.get()), values);
  adapter.storage = buffer;
  for (LoraPair& pair : adapter.pairs) {
    const std::span<float> a = rest.first(element_count(pair.a.shape));
    const std::span<float> b = rest.subspan(a.size(), element_count(pair.b.shape));
    rest = rest.subspan(a.size() + b.size());
    draw(model.modules()[pair.module], settings.seed, a, b);
    pair.a.bytes = std::as_bytes(a);
    pair.b.bytes = std::as_bytes(b);
  }
  return adapter;
}

}  // namespace graft
