#include "families/gguf/rule.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "families/family.h"

namespace graft {
namespace {

// The config's 1e-05 was stored as the nearest f32, and should not come back as 9.99999974738e-06.
double shortest(double value) {
  const auto single = static_cast<float>(value);
  return single == value ? std::strtod(fmt::format("{}", single).c_str(), nullptr) : value;
}

bool is_beside_the_text_model(std::string_view key) {
  return key.starts_with("vision.") || key.starts_with("audio.") || key.starts_with("mm.") ||
         key == "image_token_index" || key == "spatial_merge_size" ||
         key == "multimodal_projector_bias" || key == "projector_hidden_act";
}

}  // namespace

void GgufWriting::set(std::string_view key, GgufValue value) {
  metadata[fmt::format("{}.{}", architecture, key)] = std::move(value);
}

const AttentionSpec& GgufWriting::attention(std::size_t block) const {
  return std::get<AttentionSpec>(spec.blocks.at(block).mixer);
}

const DenseFeedForwardSpec& GgufWriting::feed_forward(std::size_t block) const {
  const auto& layer = spec.blocks.at(block).feed_forward;
  const auto* sparse = std::get_if<ExpertsSpec>(&layer);
  return sparse != nullptr && sparse->dense ? *sparse->dense
                                            : std::get<DenseFeedForwardSpec>(layer);
}

const AttentionSpec& GgufWriting::attention() const {
  for (const BlockSpec& block : spec.blocks) {
    if (const auto* found = std::get_if<AttentionSpec>(&block.mixer)) return *found;
  }
  refuse_layers("has attention");
}

const ExpertsSpec& GgufWriting::experts() const {
  for (const BlockSpec& block : spec.blocks) {
    if (const auto* found = std::get_if<ExpertsSpec>(&block.feed_forward)) return *found;
  }
  refuse_layers("has experts");
}

void GgufWriting::refuse_layers(std::string_view lack) const {
  fail_input(
      "{}: no layer {}, which a GGUF file of architecture '{}' needs; export it with @format=hf",
      config.source(), lack, architecture);
}

GgufReading::GgufReading(const Gguf& file, std::string architecture)
    : file_(file),
      prefix_(std::move(architecture) + "."),
      config_(std::make_shared<Json>(Json::object())) {}

std::string GgufReading::note(std::string_view key) {
  keys_read_.emplace(key);
  return prefix_ + std::string(key);
}

bool GgufReading::has(std::string_view key) { return file_.has(note(key)); }

Index GgufReading::size(std::string_view key, std::optional<Index> fallback) {
  const Index value = file_.integer(note(key), fallback);
  if (value < 0 || value > Config::kMaxSize) {
    refuse(key, fmt::format("but must be from 0 to {}", Config::kMaxSize));
  }
  return value;
}

double GgufReading::number(std::string_view key, std::optional<double> fallback) {
  if (const auto found = assumed_.find(key); found != assumed_.end()) fallback = found->second;
  const double value = shortest(file_.number(note(key), fallback));
  const auto corrected = corrected_.find(key);
  return corrected != corrected_.end() ? corrected->second : value;
}

std::string GgufReading::text(std::string_view key, std::string_view fallback) {
  return file_.text(note(key), fallback);
}

bool GgufReading::is_list(std::string_view key) {
  return has(key) && file_.metadata().at(note(key)).is_array;
}

std::vector<Index> GgufReading::sizes(std::string_view key) {
  const std::span<const Index> values = file_.integers(note(key));
  const auto in_range = [](Index value) { return value >= 0 && value <= Config::kMaxSize; };
  if (!std::ranges::all_of(values, in_range)) {
    refuse(key, fmt::format("but must have sizes from 0 to {}", Config::kMaxSize));
  }
  return {values.begin(), values.end()};
}

std::vector<Index> GgufReading::per_block(std::string_view key, std::optional<Index> fallback) {
  if (!is_list(key)) return std::vector<Index>(blocks(), size(key, fallback));
  std::vector<Index> values = sizes(key);
  if (std::ssize(values) != stored_blocks()) {
    refuse(key, fmt::format("but must have a size for each of the {} blocks", stored_blocks()));
  }
  values.resize(blocks());
  return values;
}

Index GgufReading::uniform(std::string_view key, std::optional<Index> fallback) {
  const std::vector<Index> values = per_block(key, fallback);
  if (std::ranges::count(values, values[0]) != std::ssize(values)) {
    refuse(key, "but this family has the same size in every block");
  }
  return values[0];
}

Index GgufReading::stored_blocks() {
  const Index count = size("block_count");
  if (count < 1 || count > kMaxBlocks) {
    refuse("block_count", fmt::format("but must be from 1 to {}", kMaxBlocks));
  }
  return count;
}

Index GgufReading::blocks() {
  const Index count = stored_blocks() - size("nextn_predict_layers", 0);
  if (count < 1) refuse("nextn_predict_layers", "which leaves no block for the model itself");
  return count;
}

bool GgufReading::any_block_has(std::string_view name) {
  for (Index block = blocks(); block-- > 0;) {
    if (file_.contains(fmt::format("blk.{}.{}", block, name))) return true;
  }
  return false;
}

void GgufReading::refuse(std::string_view key, std::string_view reason) const {
  file_.refuse(prefix_ + std::string(key), reason);
}

std::vector<double> GgufReading::table(const std::string& name, Index count) {
  if (!file_.contains(name)) return {};
  tables_read_.insert(name);
  const StoredTensor tensor = file_.get(name);
  if (tensor.shape != Shape{count} || count < 1 || count > kMaxHeadSize) {
    fail_input("{}: tensor '{}' has shape {}, but the metadata calls for [{}]", file_.source(),
               name, format_shape(tensor.shape), count);
  }
  std::vector<double> values;
  for (const float value : tensor.to_f32()) {
    if (!std::isfinite(value) || value <= 0) {
      fail_input("{}: tensor '{}' holds {}, but must be above zero", file_.source(), name, value);
    }
    values.push_back(shortest(value));
  }
  return values;
}

void GgufReading::set(std::string_view key, const Value& value) {
  std::string pointer = fmt::format("/{}", key);
  std::ranges::replace(pointer, '.', '/');
  std::visit([&](const auto& held) { (*config_)[Json::json_pointer(pointer)] = held; }, value);
}

Config GgufReading::finish() const {
  for (const auto& entry : file_.metadata()) {
    if (!entry.first.starts_with(prefix_)) continue;
    const std::string_view key = std::string_view(entry.first).substr(prefix_.size());
    if (keys_read_.contains(key) || is_beside_the_text_model(key)) continue;
    refuse(key,
           "a setting that Graft does not implement and that may change the result; try the "
           "model's Hugging Face folder, or a file from llama.cpp's converter");
  }
  return Config::parse(dump_json(*config_), file_.source() + ", read as a config.json");
}

}  // namespace graft
