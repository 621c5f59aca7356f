#include "weights/weight_samples.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/hash.h"
#include "base/random.h"
#include "base/range.h"
#include "base/thread_pool.h"
#include "platform/arithmetic.h"
#include "platform/machine.h"
#include "platform/mappings.h"
#include "tensor/decode.h"
#include "weights/lazy_module.h"

namespace graft {
namespace {

constexpr Index kTile = SampledPart::kTile;
// For the layers. A small model is read whole, and one of 8B parameters takes 54,000 tiles.
constexpr Index kMinTiles = 8192;
constexpr Index kMaxTiles = 65536;
constexpr Index kTokensPerPart = 16384;
constexpr int kMaxSamplingThreads = 8;

using Tile = std::array<float, kTile * kTile>;
using TileBits = std::array<std::uint32_t, kTile * kTile>;

// F16 loses digits of values not far below 2^-13, so those count as zero in the rounded hashes.
constexpr std::uint32_t without_tiny(std::uint32_t bits) {
  return static_cast<std::int32_t>(bits & 0x7fffffff) < (127 - 13) << 23 ? 0 : bits;
}

class Sampler {
 public:
  explicit Sampler(std::uint32_t key) : signs_(key), sample_{.key = key} {}

  void add(const Tile& tile, bool quantized) {
    const auto bits = std::bit_cast<TileBits>(tile);
    add_hash(DType::F32, bits);
    if (!quantized) {
      add_rounded<13>(DType::F16, bits);
      add_rounded<16>(DType::BF16, bits);
      std::uint32_t used = 0;
      for (const std::uint32_t value : bits) used |= without_tiny(value);
      used_bits_ |= used;
    }
    const std::uint64_t signs = signs_.next();
    for (Index row = 0; row < kTile; ++row) {
      std::int32_t largest = 0;
      for (Index i = 0; i < kTile; ++i) {
        largest = std::max(largest, static_cast<std::int32_t>(bits[row * kTile + i] & 0x7fffffff));
      }
      const auto peak = std::bit_cast<float>(largest);
      // Only the hashes tell of values that would overflow the sums.
      if (!std::isless(peak, 1e15F)) continue;
      peaks_ += peak * peak;
      const float sign = ((signs >> row) & 1) != 0 ? 1 : -1;
      for (Index i = 0; i < kTile; ++i) {
        const float value = tile[row * kTile + i];
        sums_[row * kTile + i] += sign * value;
        squares_[i] += value * value;
      }
    }
  }

  WeightSample finish(DType stored) {
    std::array<double, std::tuple_size_v<decltype(sample_.sums)>> sums{};
    Random signs(sample_.key + 1);
    // Each row and column of a tile spreads over all the sums.
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      sums[i % sums.size()] += (signs.next() & 1) != 0 ? sums_[i] : -sums_[i];
    }
    double largest = 1e-30;
    for (const double sum : sums) largest = std::max(largest, std::abs(sum));
    sample_.step = static_cast<float>(largest / 32000);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sample_.sums[i] = static_cast<std::int16_t>(std::lround(sums[i] / sample_.step));
    }
    // The largest square of 32 normal values is 5.8 times their mean square.
    const double squares = std::accumulate(squares_.begin(), squares_.end(), 0.0);
    sample_.size = static_cast<float>(std::sqrt(std::max(squares, peaks_ * kTile / 5.8)));
    sample_.type = (used_bits_ & 0x1fff) != 0 ? DType::F32 : DType::F16;
    if ((used_bits_ & 0xffff) == 0) sample_.type = DType::BF16;
    if (is_quantized(stored)) sample_.type = stored;
    return sample_;
  }

 private:
  void add_hash(DType type, const TileBits& bits) {
    std::uint32_t& hash = sample_.hashes.at(static_cast<std::size_t>(type));
    hash = static_cast<std::uint32_t>(derive_key(hash, hash_bytes(std::as_bytes(std::span(bits)))));
  }

  template <int kDropped>
  void add_rounded(DType type, const TileBits& bits) {
    constexpr std::uint32_t kLow = (1U << kDropped) - 1;
    TileBits rounded;
    for (std::size_t i = 0; i < bits.size(); ++i) {
      rounded[i] = without_tiny((bits[i] + kLow / 2 + ((bits[i] >> kDropped) & 1)) & ~kLow);
    }
    add_hash(type, rounded);
  }

  Random signs_;
  WeightSample sample_;
  Tile sums_{};
  std::array<float, kTile> squares_{};
  double peaks_ = 0;
  std::uint32_t used_bits_ = 0;
};

// Reads tiles of a module's matrices by transformers' numbers of their outputs and inputs.
class TileReader {
 public:
  TileReader(const ModuleSpec& module, const ModuleTensors& tensors)
      : tensors_(tensors),
        turned_(module.kind != ModuleKind::Embedding &&
                module.stored_transposed != tensors.form.transposed) {
    for (const StoredTensor& part : tensors.weights()) {
      matrices_.push_back(part.matrix());
      starts_.push_back(starts_.back() + part.row_count());
    }
  }
  TileReader(const TileReader&) = delete;
  TileReader& operator=(const TileReader&) = delete;
  // The system maps more than is read.
  ~TileReader() {
    for (const StoredTensor& part : tensors_.weights()) release_mapped_pages(part.bytes);
  }

  Tile read(Index expert, Range rows, Range cols) {
    if (turned_) std::swap(rows, cols);
    const StoredForm& form = tensors_.form;
    std::array<std::pair<const Matrix*, Index>, kTile> places;
    for (Index i = 0; i < rows.count; ++i) {
      const Index row =
          form.outputs.stored(expert * tensors_.weight.shape.end()[-2] + rows.first + i);
      const std::size_t part = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
      const Matrix& matrix = matrices_[part];
      places[i] = {&matrix, matrix.position(row - starts_[part])};
      touch(part, matrix.data + storage_bytes(matrix.type, places[i].second + cols.first));
    }
    Tile tile{};
    for (Index i = 0; i < rows.count; ++i) {
      const auto [matrix, position] = places[i];
      const Index run = form.inputs ? 1 : cols.count;
      for (Index col = 0; col < cols.count; col += run) {
        decode_run(*matrix, position + form.inputs.stored(cols.first + col),
                   std::span(tile).subspan(i * kTile + col, run));
      }
    }
    for (Index row = 0; turned_ && row < kTile; ++row) {
      for (Index i = 0; i < row; ++i) std::swap(tile[row * kTile + i], tile[i * kTile + row]);
    }
    return tile;
  }

 private:
  // A rank that keeps a shard of the model must not come to hold all of it.
  void touch(std::size_t part, const std::byte* place) {
    constexpr Index kHeldBytes = 16 << 20;
    __builtin_prefetch(place);
    held_.resize(matrices_.size());
    Range& held = held_[part];
    const Index offset = place - matrices_[part].data;
    const Index first = held.count == 0 ? offset : std::min(held.first, offset);
    const Index count = std::max(held.first + held.count, offset + 1) - first;
    held_bytes_ += count - std::exchange(held, {first, count}).count;
    if (held_bytes_ > kHeldBytes && !turned_) release();
  }

  void release() {
    for (std::size_t part = 0; part < held_.size(); ++part) {
      const std::span<const std::byte> bytes = tensors_.weights()[part].bytes;
      const Index count = std::min(held_[part].count, std::ssize(bytes) - held_[part].first);
      if (count > 0) release_mapped_pages(bytes.subspan(held_[part].first, count));
    }
    held_.clear();
    held_bytes_ = 0;
  }

  const ModuleTensors& tensors_;
  bool turned_;
  std::vector<Matrix> matrices_;
  std::vector<Index> starts_ = {0};
  /// The bytes of each matrix that have been read since the last release.
  std::vector<Range> held_;
  Index held_bytes_ = 0;
};

// The tiles of one diagonal, and how many diagonals there are.
std::pair<Index, Index> diagonals_of(const SampledPart& part) {
  return {ceil_div(std::max(part.rows, part.cols), kTile),
          ceil_div(std::min(part.rows, part.cols), kTile)};
}

Index tile_count(const SampledPart& part, const ModuleSpec& module) {
  return std::max<Index>(module.experts, 1) * part.diagonals * diagonals_of(part).first;
}

WeightSample sample_matrix(const SampledPart& part, const ModelWeights& model) {
  const ModuleSpec& module = model.modules()[part.module];
  const ModuleTensors& tensors = model.tensors(part.module);
  DType type = coarsest_type(tensors.weights());
  if (tensors.decoded_from && rounding_error(*tensors.decoded_from) > rounding_error(type)) {
    type = *tensors.decoded_from;
  }
  const auto [length, width] = diagonals_of(part);
  const Index tiles = tile_count(part, module);
  const auto band = [](Index number, Index size) {
    return Range{number * kTile, std::min(kTile, size - number * kTile)};
  };
  TileReader reader(module, tensors);
  Sampler sampler(part.key);
  for (Index tile = part.key % std::min(part.stride, tiles); tile < tiles; tile += part.stride) {
    const Index diagonal = tile % part.diagonals;
    const Index expert = tile / part.diagonals / length;
    Index down = tile / part.diagonals % length;
    Index across = (down * width / length + expert + diagonal * width / part.diagonals) % width;
    if (part.rows < part.cols) std::swap(down, across);
    Range rows = band(down, part.rows);
    rows.first += part.first_row;
    sampler.add(reader.read(expert, rows, band(across, part.cols)), is_quantized(type));
  }
  return sampler.finish(type);
}

WeightSample sample_whole(const SampledPart& part, const ModelWeights& model) {
  const LazyModule module = lazy_module(model.tensors(part.module));
  const LazyTensor& tensor = part.is_bias ? module.bias.value() : module.weight;
  const std::vector<float> values = tensor.to_f32();
  Sampler sampler(part.key);
  for (std::size_t first = 0; first < values.size(); first += Tile().size()) {
    Tile tile{};
    std::copy_n(&values[first], std::min(tile.size(), values.size() - first), tile.begin());
    sampler.add(tile, is_quantized(tensor.type));
  }
  return sampler.finish(tensor.type);
}

std::vector<SampledPart> parts_of(const ModelWeights& model) {
  std::vector<SampledPart> parts;
  for (ModuleId id = 0; id < model.modules().size(); ++id) {
    const ModuleSpec& module = model.modules()[id];
    const bool per_token = module.role == Role::Embedding || module.role == Role::Head ||
                           module.role == Role::PerLayerEmbedding;
    const bool looks_up = module.kind == ModuleKind::Embedding;
    const Index rows = looks_up ? module.in : module.out;
    const Index max_rows = per_token ? kTokensPerPart : rows;
    for (Index first = 0; first < rows; first += max_rows) {
      parts.push_back({id, false, per_token, first, std::min(max_rows, rows - first),
                       looks_up ? module.out : module.in});
    }
    if (module.has_bias) {
      parts.push_back({id, true, per_token, 0, element_count(module.bias_shape()), 1});
    }
  }
  return parts;
}

bool is_tiled(const SampledPart& part, const ModelWeights& model) {
  return !part.is_bias && model.modules()[part.module].is_matrix();
}

}  // namespace

double rounding_error(DType type) {
  // By DType.
  static constexpr std::array kErrors = {1e-6,  0.00021, 0.0017, 0.0055, 0.087, 0.079, 0.043,
                                         0.038, 0.30,    0.15,   0.072,  0.036, 0.018, 0.077,
                                         0.077, 0.115,   0.027,  0.092,  0.115};
  return kErrors.at(static_cast<std::size_t>(type));
}

DType coarsest_type(std::span<const StoredTensor> tensors) {
  const auto error = [](const StoredTensor& tensor) { return rounding_error(tensor.type); };
  return std::ranges::max_element(tensors, {}, error)->type;
}

std::vector<SampledPart> sampled_parts(const ModelWeights& model) {
  std::vector<SampledPart> parts = parts_of(model);
  Index tiles = 1;
  for (const SampledPart& part : parts) {
    if (part.per_token || !is_tiled(part, model)) continue;
    tiles += tile_count(part, model.modules()[part.module]);
  }
  for (SampledPart& part : parts) {
    const ModuleSpec& module = model.modules()[part.module];
    const std::array<Index, 6> facts = {static_cast<Index>(part.module),
                                        part.is_bias ? 1 : 0,
                                        part.first_row,
                                        part.rows,
                                        part.cols,
                                        module.experts};
    part.key = static_cast<std::uint32_t>(hash_bytes(std::as_bytes(std::span(facts))));
    part.values = part.rows * part.cols;
    if (!is_tiled(part, model)) continue;
    part.diagonals = std::clamp<Index>(kMinTiles / tiles, 1, diagonals_of(part).second);
    if (!part.per_token) part.stride = ceil_div(tiles, kMaxTiles);
    part.values = ceil_div(tile_count(part, module), part.stride) * std::min(part.rows, kTile) *
                  std::min(part.cols, kTile);
  }
  return parts;
}

std::vector<WeightSample> sample_weights(const ModelWeights& model) {
  const std::vector<SampledPart> parts = sampled_parts(model);
  std::vector<WeightSample> samples(parts.size());
  ThreadPool pool(std::min(usable_cores(), kMaxSamplingThreads));
  pool.run(std::ssize(parts), [&](Index task, int /*worker*/) {
    const SampledPart& part = parts[task];
    samples[task] = is_tiled(part, model) ? sample_matrix(part, model) : sample_whole(part, model);
  });
  return samples;
}

}  // namespace graft
