#include "weights/quantized_weights.h"

#include <algorithm>

#include "families/family.h"
#include "platform/arithmetic.h"
#include "platform/error.h"
#include "tensor/scales.h"
#include "weights/lazy_module.h"

namespace graft {
namespace {

constexpr std::string_view kKey = "quantization_config";
constexpr std::string_view kFp8Scales = "_scale_inv";
constexpr std::string_view kNf4State = ".quant_state.bitsandbytes__nf4";
constexpr std::size_t kMaxStateBytes = 4096;

[[noreturn]] void refuse_scheme(const Config& config, std::string_view scheme) {
  fail_input(
      "{}: the weights are quantised with {:.100}, which is not supported; use the model's "
      "original, GGUF, FP8 or bitsandbytes NF4 release",
      config.source(), scheme);
}

std::string scheme_name(const std::string& method) {
  if (method == "gptq") return "GPTQ";
  return method == "awq" ? "AWQ" : fmt::format("'{}'", method);
}

[[noreturn]] void fail_tensor(const RawTensor& tensor, std::string_view problem) {
  fail_input("{}: tensor '{:.200}' {}; the files are damaged, or not as transformers writes them",
             tensor.source, tensor.name, problem);
}

RawTensor take_required(const RawTensor& weight, TakeCompanion take, std::string_view suffix) {
  std::optional<RawTensor> tensor = take(suffix);
  if (!tensor)
    fail_tensor(weight, fmt::format("has no '{:.200}{}' beside it", weight.name, suffix));
  return *std::move(tensor);
}

void expect_values(const RawTensor& tensor, std::string_view type, Index count) {
  if (tensor.type == type && element_count(tensor.shape) == count) return;
  fail_tensor(tensor, fmt::format("is {} {}, where {} values of {} belong", tensor.type,
                                  format_shape(tensor.shape), count, type));
}

void check_expert_count(const RawTensor& fused) {
  if (fused.shape.front() <= kMaxExperts) return;
  fail_tensor(fused, fmt::format("has {} experts, beyond the limit of {}", fused.shape.front(),
                                 kMaxExperts));
}

void set_factors(Scales& scales, const RawTensor& factors, Index count) {
  const StoredTensor floats = factors.as_floats();
  expect_values(factors, factors.type, count);
  scales.type = floats.type;
  scales.factors = floats.bytes.data();
}

// bitsandbytes keeps a weight's shape and block sizes as JSON, in a tensor of bytes.
Config read_nf4_state(const RawTensor& state) {
  if (state.type != "U8" || state.bytes.size() > kMaxStateBytes) {
    fail_tensor(state, fmt::format("is not a text of at most {} bytes", kMaxStateBytes));
  }
  return Config::parse({reinterpret_cast<const char*>(state.bytes.data()), state.bytes.size()},
                       fmt::format("{}: tensor '{:.200}'", state.source, state.name));
}

Index required_size(const Config& state, std::string_view key) {
  if (!state.has(key)) fail_input("{} has no '{}'; the file is damaged", state.source(), key);
  return state.size(key, 1);
}

bool are_sizes(const std::vector<Index>& sizes, std::size_t count) {
  return sizes.size() == count && std::ranges::all_of(sizes, [](Index size) {
           return size > 0 && size <= Config::kMaxSize;
         });
}

StoredTensor read_nf4(const RawTensor& weight, const Config& state, TakeCompanion take) {
  const Shape shape = state.integers("shape");
  if (!are_sizes(shape, 2)) state.refuse("shape", "but must be the two sizes of a matrix");
  if (state.text("quant_type", "nf4") != "nf4") state.refuse("quant_type", "but must be nf4");
  Scales scales = {.row_length = element_count(shape),
                   .tile_cols = required_size(state, "blocksize")};
  if (scales.tile_cols % 2 != 0) state.refuse("blocksize", "but must be even");
  // Whatever type `quant_storage` gave the tensor, it is a string of bytes.
  const Index bytes = storage_bytes(DType::NF4, scales.row_length);
  if (std::ssize(weight.bytes) != bytes) {
    fail_tensor(weight, fmt::format("has {} bytes, where its shape {} calls for {}",
                                    weight.bytes.size(), format_shape(shape), bytes));
  }
  const RawTensor levels = take_required(weight, take, ".quant_map");
  expect_values(levels, "F32", kNf4Levels.size());
  if (!std::ranges::equal(levels.as_floats().to_f32(), kNf4Levels)) {
    fail_tensor(levels, "does not hold the values of NF4");
  }

  const Index tiles = ceil_div(scales.row_length, scales.tile_cols);
  const RawTensor largest = take_required(weight, take, ".absmax");
  if (const std::optional<RawTensor> nested = take(".nested_absmax")) {
    const RawTensor nested_levels = take_required(weight, take, ".nested_quant_map");
    expect_values(largest, "U8", tiles);
    expect_values(nested_levels, "F32", 256);
    scales.codes = largest.bytes.data();
    scales.levels = nested_levels.bytes.data();
    scales.codes_per_factor = required_size(state, "nested_blocksize");
    scales.shift = static_cast<float>(state.number("nested_offset"));
    set_factors(scales, *nested, ceil_div(tiles, scales.codes_per_factor));
  } else if (largest.type == "U8") {
    take_required(weight, take, ".nested_absmax");
  } else {
    set_factors(scales, largest, tiles);
  }
  return {DType::NF4, shape, weight.bytes, std::make_shared<Scales>(scales)};
}

}  // namespace

StoredTensor fp8_with_one_scale(const RawTensor& matrix, const RawTensor& scale) {
  if (matrix.type != "F8_E4M3") {
    fail_tensor(matrix, fmt::format("has a scale, but is {} and not F8_E4M3", matrix.type));
  }
  Scales scales = {
      .row_length = matrix.shape.at(1), .tile_rows = matrix.shape[0], .tile_cols = matrix.shape[1]};
  set_factors(scales, scale, 1);
  return {DType::FP8, matrix.shape, matrix.bytes, std::make_shared<Scales>(scales)};
}

QuantizedWeights::QuantizedWeights(const Config& config) {
  const Config owner = config.is_set(kKey) ? config : config.section("text_config");
  const Config settings = owner.section(kKey);
  const std::string method = settings.text("quant_method", "");
  if (method.empty() && config.is_set("quantization")) refuse_scheme(config, "MLX");
  if (!owner.is_set(kKey)) return;

  if (settings.flag("load_in_4bit", false)) {
    const std::string kind = settings.text("bnb_4bit_quant_type", "fp4");
    if (kind != "nf4") refuse_scheme(config, "bitsandbytes " + kind);
    type_ = DType::NF4;
  } else if (settings.flag("load_in_8bit", false)) {
    refuse_scheme(config, "bitsandbytes int8");
  } else if (method == "mxfp4") {
    type_ = DType::FP4;
  } else if (method == "fp8") {
    type_ = DType::FP8;
    constexpr std::string_view kTile = "weight_block_size";
    if (settings.is_null(kTile)) return;
    tile_ = settings.has(kTile) ? settings.integers(kTile) : std::vector<Index>{128, 128};
    if (!are_sizes(tile_, 2)) settings.refuse(kTile, "but must be two positive sizes");
  } else {
    refuse_scheme(config,
                  method.empty() ? "a scheme that has no 'quant_method'" : scheme_name(method));
  }
}

std::optional<StoredTensor> QuantizedWeights::read(const RawTensor& weight,
                                                   TakeCompanion take) const {
  if (type_ == DType::NF4) {
    if (const auto state = take(kNf4State)) return read_nf4(weight, read_nf4_state(*state), take);
    if (weight.type == "U8") take_required(weight, take, kNf4State);
  } else if (type_ == DType::FP8) {
    if (weight.type == "F8_E4M3") return read_fp8(weight, 2, take).front();
    if (take(kFp8Scales)) {
      fail_tensor(weight, fmt::format("has scales, but is {} and not F8_E4M3", weight.type));
    }
  }
  return std::nullopt;
}

std::vector<StoredTensor> QuantizedWeights::read_experts(const RawTensor& weight,
                                                         TakeCompanion take) const {
  if (type_ == DType::FP8 && weight.type == "F8_E4M3") return read_fp8(weight, 3, take);
  if (type_ == DType::NF4 && take(kNf4State)) {
    fail_input(
        "{}: tensor '{:.200}' holds all experts in NF4, which is not supported; use the model's "
        "original release with @quantize=nf4",
        weight.source, weight.name);
  }
  // It refuses scales that lie beside floats.
  read(weight, take);
  return {};
}

std::vector<StoredTensor> QuantizedWeights::read_packed_experts(TakeCompanion take) const {
  const std::optional<RawTensor> codes = type_ == DType::FP4 ? take("_blocks") : std::nullopt;
  if (!codes) return {};
  if (codes->type != "U8" || !are_sizes(codes->shape, 4) || codes->shape.back() != kFp4Tile / 2) {
    fail_tensor(*codes, fmt::format("is {} {}, where U8 [experts, rows, blocks, {}] belongs",
                                    codes->type, format_shape(codes->shape), kFp4Tile / 2));
  }
  const std::optional<RawTensor> exponents = take("_scales");
  if (!exponents) fail_tensor(*codes, "has no '_scales' beside it");
  const Shape grid(codes->shape.begin(), codes->shape.end() - 1);
  if ((exponents->type != "U8" && exponents->type != "F8_E8M0") || exponents->shape != grid) {
    fail_tensor(*exponents, fmt::format("is {} {}, where U8 {} belongs", exponents->type,
                                        format_shape(exponents->shape), format_shape(grid)));
  }
  const Scales scales = {.row_length = grid[2] * kFp4Tile,
                         .tile_cols = kFp4Tile,
                         .exponents = exponents->bytes.data()};
  check_expert_count(*codes);
  return split_experts({DType::FP4,
                        {grid[0], grid[1], scales.row_length},
                        codes->bytes,
                        std::make_shared<Scales>(scales)})
      .parts;
}

std::vector<StoredTensor> QuantizedWeights::read_fp8(const RawTensor& weight, std::size_t axes,
                                                     TakeCompanion take) const {
  if (!are_sizes(weight.shape, axes)) {
    fail_tensor(weight, axes == 2 ? "is F8_E4M3, but not a matrix"
                                  : "is F8_E4M3, but not a matrix for each expert");
  }
  const Shape shape(weight.shape.end() - 2, weight.shape.end());
  const RawTensor factors = take_required(weight, take, kFp8Scales);
  std::vector<Index> tile = tile_.empty() ? shape : tile_;
  // Without blocks, a fused gate and up keep the one scale that each had.
  if (tile_.empty() && factors.shape == Shape{weight.shape[0], 2, 1} && axes == 3 &&
      tile[0] % 2 == 0)
    tile[0] /= 2;
  Shape grid = {ceil_div(shape[0], tile[0]), ceil_div(shape[1], tile[1])};
  const Index tiles = element_count(grid);
  if (axes == 3) {
    check_expert_count(weight);
    grid.insert(grid.begin(), weight.shape[0]);
  }
  if (tiles > 1 && factors.shape != grid) {
    fail_tensor(factors,
                fmt::format("has shape {}, where blocks of {} call for {}",
                            format_shape(factors.shape), format_shape(tile), format_shape(grid)));
  }
  Scales scales = {.row_length = shape[1], .tile_rows = tile[0], .tile_cols = tile[1]};
  set_factors(scales, factors, element_count(grid));
  // Each expert's tiles start at its first row.
  std::vector<StoredTensor> matrices;
  const Index size = element_count(shape);
  for (Index start = 0; start < std::ssize(weight.bytes); start += size) {
    matrices.push_back(
        {DType::FP8, shape, weight.bytes.subspan(start, size), std::make_shared<Scales>(scales)});
    scales.factors += float_bytes(scales.type, tiles);
  }
  return matrices;
}

}  // namespace graft
