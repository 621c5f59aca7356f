#include "export/keeping_type.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <numeric>

#include "families/family.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

/// A tensor's sample is this many runs of rows, each of about so many values.
constexpr Index kSampleRuns = 8;
constexpr Index kRunValues = 2048;
constexpr Index kScanValues = 1 << 16;

/// Half of what is promised, which leaves room for the sample's error.
constexpr double kMaxLostInSample = kMaxLost / 2;
/// Noise is harmless if it is this small beside the change. More of it is, if it is also as small
/// beside the weights as F16's.
constexpr double kMaxNoise = 0.05;
constexpr double kMaxFineNoise = 0.5;
constexpr double kNoiseOfF16 = 0x1p-11;

/// Sums kept apart, so that the compiler may use vectors.
constexpr Index kLanes = 8;

double dot(const std::vector<float>& left, const std::vector<float>& right) {
  std::array<double, kLanes> sums{};
  for (std::size_t first = 0; first < left.size(); first += kLanes) {
    for (Index i = 0; i < kLanes; ++i) sums[i] += double{left[first + i]} * right[first + i];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

struct TensorSample {
  RoundingSums sums;
  double weight_weight = 0;
  /// How many of the tensor's values lie in rows that changed.
  double changed = 0;
};

/// Adds `count` rows that stand for `multiple` times as many, if they changed.
void sample_rows(const TunedTensor& tensor, Index first, Index count, double multiple,
                 TensorSample& sample) {
  const OutputTensor& output = tensor.output;
  std::vector<float> tuned(count * output.values.cols());
  std::vector<float> before(tuned.size());
  output.values.decode(first, tuned);
  tensor.before.decode(first, before);
  if (tuned == before) return;
  std::vector<std::byte> encoded(storage_bytes(output.file_type, std::ssize(tuned)));
  if (output.encode) {
    output.encode(first, tuned, encoded.data());
  } else {
    encode_values(output.file_type, tuned, encoded.data());
  }
  sample.sums.add(RoundingSums::of(before, tuned, output.file_type, encoded.data()), multiple);
  for (const float value : tuned) sample.weight_weight += multiple * value * value;
  sample.changed += multiple * static_cast<double>(tuned.size());
}

TensorSample sample_tensor(const TunedTensor& tensor) {
  const Index rows = tensor.before.rows();
  const Index run = ceil_div(kRunValues, tensor.before.cols());
  TensorSample sample;
  if (rows > kSampleRuns * run) {
    const double multiple = static_cast<double>(rows) / static_cast<double>(kSampleRuns * run);
    const Index stride = rows / kSampleRuns;
    for (Index i = 0; i < kSampleRuns; ++i) {
      // Each at another place in its stride, which may be a whole number of heads or experts.
      sample_rows(tensor, i * stride + (stride - run) * i / kSampleRuns, run, multiple, sample);
    }
  }
  if (sample.changed > 0) return sample;
  // A small tensor, or one of which only a few rows changed, such as those of new tokens.
  for (Index first = 0; first < rows; first += run) {
    sample_rows(tensor, first, std::min(run, rows - first), 1, sample);
  }
  return sample;
}

struct Trial {
  MergeRounding rounding;
  bool keeps = true;
};

Trial try_types(std::span<const TunedTensor> tensors, ThreadPool& pool) {
  std::vector<TensorSample> samples(tensors.size());
  try {
    pool.run(std::ssize(tensors),
             [&](Index i, int /*worker*/) { samples[i] = sample_tensor(tensors[i]); });
  } catch (const InputError&) {
    // A block cannot hold some value. Any other fault shows again when the tensor is written.
    return {{.lost = 1}, false};
  }
  TensorSample all;
  double values_lost = 0;
  for (const TensorSample& sample : samples) {
    const std::optional<MergeRounding> rounding = sample.sums.rounding();
    if (!rounding) continue;
    all.sums.add(sample.sums, 1);
    all.weight_weight += sample.weight_weight;
    all.changed += sample.changed;
    values_lost += sample.changed * rounding->lost;
  }
  std::optional<MergeRounding> rounding = all.sums.rounding();
  if (!rounding) return {};
  // A few rows that changed much must not hide the loss of all the rest.
  rounding->lost = std::max(rounding->lost, values_lost / all.changed);
  const bool is_fine = std::sqrt(all.sums.error_error / all.weight_weight) <= kNoiseOfF16;
  const bool is_quiet = rounding->noise <= (is_fine ? kMaxFineNoise : kMaxNoise);
  return {*rounding, rounding->lost <= kMaxLostInSample && is_quiet};
}

bool fit_f16(std::span<const LazyTensor> tensors, ThreadPool& pool) {
  constexpr float kLargest = 65504;
  std::atomic<bool> fit = true;
  for (const LazyTensor& given : tensors) {
    const LazyTensor& tensor = given.transpose ? *given.transpose : given;
    const Index block = ceil_div(kScanValues, tensor.cols());
    pool.run(ceil_div(tensor.rows(), block), [&](Index i, int /*worker*/) {
      std::vector<float> values(std::min(block, tensor.rows() - i * block) * tensor.cols());
      tensor.decode(i * block, values);
      int beyond = 0;
      for (const float value : values) beyond |= static_cast<int>(std::fabs(value) > kLargest);
      if (beyond != 0) fit = false;
    });
  }
  return fit;
}

/// The first of `ladder` that keeps the change, or else F32. F16 must also hold all of `narrowed`.
TypeChoice climb(std::span<const TunedTensor> tensors, std::span<const DType> ladder,
                 std::span<const LazyTensor> narrowed, int threads) {
  const auto is_exact = [](const TunedTensor& tensor) {
    return tensor.output.file_type == DType::F32;
  };
  if (std::ranges::all_of(tensors, is_exact)) return {};
  ThreadPool pool(threads);
  const Trial own = try_types(tensors, pool);
  if (own.keeps) return {std::nullopt, own.rounding};
  for (const DType type : ladder) {
    std::vector<TunedTensor> wider(tensors.begin(), tensors.end());
    for (TunedTensor& tensor : wider) tensor.output = widened(tensor.output, type);
    if (try_types(wider, pool).keeps && (type != DType::F16 || fit_f16(narrowed, pool))) {
      return {type, own.rounding};
    }
  }
  return {DType::F32, own.rounding};
}

TypeChoice for_folder(const ModelWeights& base, std::span<const LazyModule> before,
                      std::span<const LazyModule> tuned,
                      const std::function<bool(ModuleId)>& may_differ, int threads) {
  std::vector<TunedTensor> tensors;
  std::vector<LazyTensor> all;
  const auto add = [&](ModuleId id, const LazyTensor& old_values, const LazyTensor& values) {
    all.push_back(values);
    if (!may_differ(id)) return;
    // Any row of a transposed tensor costs the whole matrix.
    const bool turned = old_values.transpose && values.transpose;
    tensors.push_back({{"", turned ? *values.transpose : values, base.float_type()},
                       turned ? *old_values.transpose : old_values});
  };
  for (ModuleId id = 0; id < tuned.size(); ++id) {
    add(id, before[id].weight, tuned[id].weight);
    if (tuned[id].bias) add(id, *before[id].bias, *tuned[id].bias);
  }
  std::vector<DType> ladder;
  if (runs_in_f16(base.family())) ladder.push_back(DType::F16);
  return climb(tensors, ladder, all, threads);
}

}  // namespace

RoundingSums RoundingSums::of(std::span<const float> before, std::span<const float> tuned,
                              DType type, const std::byte* encoded) {
  std::vector<float> change(round_up(std::ssize(tuned), kLanes));
  std::vector<float> error(change.size());
  decode_values(type, encoded, std::span(error).first(tuned.size()));
  for (std::size_t i = 0; i < tuned.size(); ++i) {
    change[i] = tuned[i] - before[i];
    error[i] -= tuned[i];
  }
  return {dot(change, change), dot(change, error), dot(error, error)};
}

void RoundingSums::add(const RoundingSums& other, double times) {
  change_change += times * other.change_change;
  change_error += times * other.change_error;
  error_error += times * other.error_error;
}

std::optional<MergeRounding> RoundingSums::rounding() const {
  if (change_change == 0) return std::nullopt;
  // The error has a part that undoes the change, and a part at right angles to it.
  const double lost = (0 - change_error) / change_change;
  const double rest = error_error / change_change - lost * lost;
  return MergeRounding{lost, std::sqrt(std::max(rest, 0.0))};
}

void RoundingMeter::watch(OutputTensor& tensor, LazyTensor before) {
  tensor.observe = [this, base = std::move(before), type = tensor.file_type](
                       Index first, std::span<const float> merged, const std::byte* encoded) {
    std::vector<float> old_values(merged.size());
    base.decode(first, old_values);
    const RoundingSums block = RoundingSums::of(old_values, merged, type, encoded);
    const std::scoped_lock lock(mutex_);
    sums_.add(block, 1);
  };
}

std::optional<MergeRounding> RoundingMeter::result() const { return sums_.rounding(); }

std::string TypeChoice::verdict(std::string_view what) const {
  const std::string harm = in_own_types.lost > kMaxLostInSample
                               ? fmt::format("undo {:.0f}% of it", 100 * in_own_types.lost)
                               : fmt::format("add noise {:.2g} times its size", in_own_types.noise);
  return fmt::format("writing {} in {} to keep the fine-tune; the base's type would {}", what,
                     dtype_name(wider.value()), harm);
}

TypeChoice keeping_type(const ModelWeights& base, std::span<const LazyModule> tuned, int threads) {
  const auto is_own = [&](ModuleId id) {
    return base.modules()[id].role != Role::Head || !base.spec().tied_head;
  };
  return for_folder(base, lazy_modules(base), tuned, is_own, threads);
}

TypeChoice keeping_type(const ModelWeights& base, const MergedModel& model, int threads) {
  const auto is_changed = [&](ModuleId id) {
    return model.changed_weights.contains(id) || model.changed_biases.contains(id);
  };
  return for_folder(base, model.base, model.merged, is_changed, threads);
}

TypeChoice keeping_type(std::span<const TunedTensor> tensors, int threads) {
  std::vector<LazyTensor> narrowed;
  for (const TunedTensor& tensor : tensors) {
    if (tensor.output.file_type != DType::F32) narrowed.push_back(tensor.output.values);
  }
  return climb(tensors, std::array{DType::Q8_0, DType::F16}, narrowed, threads);
}

OutputTensor widened(OutputTensor tensor, DType type) {
  const auto precision = [](DType of) {
    constexpr std::array kAscending = {DType::Q8_0, DType::BF16, DType::F16, DType::F32};
    const auto* found = std::ranges::find(kAscending, of);
    return found == kAscending.end() ? -1 : found - kAscending.begin();
  };
  if (precision(type) > precision(tensor.file_type) &&
      tensor.values.cols() % block_values(type) == 0) {
    tensor.file_type = type;
    tensor.encode = nullptr;
  }
  return tensor;
}

}  // namespace graft
