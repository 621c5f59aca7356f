#include "formats/gguf.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <fstream>

#include "base/paths.h"
#include "formats/gguf_header.h"
#include "platform/error.h"

namespace graft {
namespace {

bool is_real(const GgufValue& value) {
  return value.type == GgufType::F32 || value.type == GgufType::F64;
}

bool is_integer(const GgufValue& value) { return !is_real(value) && value.type != GgufType::Text; }

std::string show(const GgufValue& value) {
  const std::size_t size = value.integers.size() + value.reals.size() + value.texts.size();
  if (value.is_array) return fmt::format("a list of {}", size);
  if (value.type == GgufType::Text) return fmt::format("\"{:.200}\"", value.texts[0]);
  if (value.type == GgufType::Bool) return value.integers[0] != 0 ? "true" : "false";
  return is_real(value) ? fmt::format("{:g}", value.reals[0]) : std::to_string(value.integers[0]);
}

}  // namespace

bool is_gguf_file(const Path& path) {
  if (!is_file(path)) return false;
  if (path.extension() == ".gguf") return true;
  // Ollama keeps its models under their hashes.
  std::string start(4, '\0');
  std::ifstream file(path);
  if (!file) fail_input("cannot read {}: {}", path.string(), errno_text());
  file.read(start.data(), std::ssize(start));
  return start == "GGUF";
}

std::vector<std::string> gguf_shard_names(const std::string& name) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  const auto fits = [](char wanted, char found) {
    return wanted == '#' ? std::isdigit(static_cast<unsigned char>(found)) != 0 : wanted == found;
  };
  const std::string_view stem(name.data(), name.size() - std::min(name.size(), kPattern.size()));
  const std::string ending = name.substr(stem.size());
  if (!std::ranges::equal(kPattern, ending, fits)) return {name};
  const int own = std::stoi(ending.substr(1, 5));
  const int count = std::stoi(ending.substr(10, 5));
  if (own < 1 || own > count) return {name};
  if (count > kMaxGgufShards) {
    fail_input("{} is one of {} shards, and the limit is {}", name, count, kMaxGgufShards);
  }
  std::vector<std::string> names;
  for (int shard = 1; shard <= count; ++shard) {
    names.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", stem, shard, count));
  }
  return names;
}

Gguf Gguf::open(const Path& file, FileAccess access) {
  const std::vector<std::string> shards = gguf_shard_names(file.string());
  for (const std::string& shard : shards) {
    std::error_code ignored;
    if (shards.size() > 1 && !std::filesystem::exists(shard, ignored)) {
      fail_input("{} is missing; the model is split into {} files, which must lie in one folder",
                 shard, shards.size());
    }
  }
  Gguf whole;
  for (std::int64_t index = 0; index < std::ssize(shards); ++index) {
    Gguf part;
    part.source_ = shards[index];
    part.metadata_ =
        whole.add(whole.files_.emplace_back(part.source_, access).bytes(), part.source_);
    // A merged file says that it has no shards.
    if (std::max<std::int64_t>(part.integer("split.count", 1), 1) != std::ssize(shards)) {
      part.refuse("split.count", "but shards must keep their names, NAME-00001-of-0000N.gguf");
    }
    if (part.integer("split.no", 0) != index) {
      part.refuse("split.no", fmt::format("but its name calls for {}", index));
    }
    if (index > 0) continue;
    whole.source_ = std::move(part.source_);
    whole.metadata_ = std::move(part.metadata_);
  }
  const std::int64_t found = std::ssize(whole.entries_);
  if (shards.size() > 1 && whole.integer("split.tensors.count", found) != found) {
    whole.refuse("split.tensors.count",
                 fmt::format("but the shards hold {}; check that they are of one model", found));
  }
  return whole;
}

Gguf Gguf::parse(std::span<const std::byte> bytes, const std::string& source) {
  Gguf file;
  file.source_ = source;
  file.metadata_ = file.add(bytes, source);
  return file;
}

Gguf Gguf::of(std::string source, GgufMetadata metadata,
              const std::map<std::string, StoredTensor>& tensors) {
  Gguf file;
  file.source_ = std::move(source);
  file.metadata_ = std::move(metadata);
  for (const auto& [name, tensor] : tensors) {
    file.entries_[name] = {find_gguf_type(tensor.type)->id, tensor.shape, tensor.bytes};
  }
  return file;
}

GgufMetadata Gguf::add(std::span<const std::byte> bytes, const std::string& source) {
  GgufHeader header = parse_gguf_header(bytes, source);
  if (std::ssize(entries_) + std::ssize(header.tensors) > kMaxGgufTensors) {
    fail_input("{}: the shards hold more tensors than the limit of {}", source, kMaxGgufTensors);
  }
  for (GgufEntry& tensor : header.tensors) {
    const Entry entry = {tensor.type->id, std::move(tensor.shape), tensor.bytes};
    if (!entries_.emplace(tensor.name, entry).second) {
      fail_input("{}: tensor '{:.200}' appears twice; convert the model again", source,
                 tensor.name);
    }
  }
  return std::move(header.metadata);
}

const GgufValue* Gguf::find(std::string_view key, bool required) const {
  const auto found = metadata_.find(key);
  if (found != metadata_.end()) return &found->second;
  if (required) fail_input("{} lacks the key '{:.200}'; convert the model again", source_, key);
  return nullptr;
}

std::int64_t Gguf::integer(std::string_view key, std::optional<std::int64_t> fallback) const {
  const GgufValue* value = find(key, !fallback);
  if (value == nullptr) return fallback.value_or(0);
  if (value->is_array || !is_integer(*value)) refuse(key, "but must be one whole number");
  return value->integers[0];
}

double Gguf::number(std::string_view key, std::optional<double> fallback) const {
  const GgufValue* value = find(key, !fallback);
  if (value == nullptr) return fallback.value_or(0);
  if (value->is_array || value->type == GgufType::Text) refuse(key, "but must be one number");
  if (is_integer(*value)) return static_cast<double>(value->integers[0]);
  if (!std::isfinite(value->reals[0])) refuse(key, "but must be finite");
  return value->reals[0];
}

bool Gguf::flag(std::string_view key, bool fallback) const {
  const GgufValue* value = find(key, false);
  if (value == nullptr) return fallback;
  if (value->is_array || !is_integer(*value)) refuse(key, "but must be true or false");
  return value->integers[0] != 0;
}

std::string Gguf::text(std::string_view key, std::optional<std::string_view> fallback) const {
  const GgufValue* value = find(key, !fallback);
  if (value == nullptr) return std::string(fallback.value_or(""));
  if (value->is_array || value->type != GgufType::Text) refuse(key, "but must be one string");
  return value->texts[0];
}

std::span<const std::int64_t> Gguf::integers(std::string_view key) const {
  const GgufValue* value = find(key, false);
  if (value == nullptr) return {};
  if (!is_integer(*value)) refuse(key, "but must hold whole numbers");
  return value->integers;
}

std::span<const double> Gguf::reals(std::string_view key) const {
  const GgufValue* value = find(key, false);
  if (value == nullptr) return {};
  if (!is_real(*value)) refuse(key, "but must hold floating-point numbers");
  return value->reals;
}

std::span<const std::string> Gguf::texts(std::string_view key) const {
  const GgufValue* value = find(key, false);
  if (value == nullptr) return {};
  if (value->type != GgufType::Text) refuse(key, "but must hold strings");
  return value->texts;
}

void Gguf::refuse(std::string_view key, std::string_view reason) const {
  const GgufValue* value = find(key, false);
  fail_input("{}: '{:.200}' is {}, {}", source_, key, value != nullptr ? show(*value) : "not given",
             reason);
}

std::vector<std::string> Gguf::names() const {
  std::vector<std::string> result;
  result.reserve(entries_.size());
  for (const auto& entry : entries_) result.push_back(entry.first);
  return result;
}

StoredTensor Gguf::get(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    fail_input("{} has no tensor '{}'; convert or download the model again", source_, name);
  }
  const Entry& entry = found->second;
  const GgufTensorType& type = *find_gguf_type(entry.type);
  if (!type.type) {
    fail_input(
        "{}: tensor '{:.200}' has type {}, which Graft does not read; it reads F32, F16, BF16, "
        "Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, IQ4_NL, IQ4_XS and MXFP4",
        source_, name, type.name);
  }
  return {*type.type, entry.shape, entry.bytes};
}

}  // namespace graft
