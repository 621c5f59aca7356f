#include "formats/gguf.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>
#include <cstring>
#include <fstream>

#include "base/paths.h"
#include "base/units.h"
#include "formats/gguf_types.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

struct GgufEntry {
  std::string name;
  const GgufTensorType* type = nullptr;
  /// Row-major.
  Shape shape;
  std::span<const std::byte> bytes;
};

struct GgufHeader {
  GgufMetadata metadata;
  /// Each lies inside the file and apart from the others.
  std::vector<GgufEntry> tensors;
};

constexpr std::uint32_t kArray = 9;
constexpr std::uint64_t kMaxNameBytes = 65535;
constexpr std::uint32_t kMaxDimensions = 4;
constexpr std::int64_t kMaxTensorValues = std::int64_t{1} << 48;
constexpr std::int64_t kMaxAlignment = 1 << 20;
constexpr std::string_view kAgain = "download or copy it again";

/// Reads the front of one file, which messages call `source`. Time and memory are bounded by the
/// limits in gguf.h, whatever counts the file claims.
class HeaderParser {
 public:
  HeaderParser(std::span<const std::byte> file, const std::string& source)
      : file_(file), source_(source) {}

  GgufHeader parse() && {
    check_kind();
    const std::int64_t tensors = count("tensors", kMaxGgufTensors);
    const std::int64_t keys = count("metadata keys", kMaxGgufKeys);
    for (std::int64_t i = 0; i < keys; ++i) read_key();
    std::vector<Placement> placements;
    for (std::int64_t i = 0; i < tensors; ++i) placements.push_back(read_entry());
    place(std::move(placements));
    return std::move(header_);
  }

 private:
  struct Placement {
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    std::size_t entry = 0;
  };

  [[noreturn]] void damaged(const std::string& fault) const {
    fail_input("{} is damaged: {}; {}", source_, fault, kAgain);
  }

  const std::byte* take(std::uint64_t size) {
    if (size > file_.size() - at_) {
      fail_input("{} is cut off or damaged: it ends within its header, at {}; {}", source_, place_,
                 kAgain);
    }
    if (at_ + size > kMaxGgufHeaderBytes) {
      fail_input("{}: the header is larger than the limit of {}", source_,
                 format_bytes(kMaxGgufHeaderBytes));
    }
    at_ += size;
    return file_.data() + at_ - size;
  }

  template <class Number>
  Number number() {
    Number value{};
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }

  std::int64_t count(std::string_view what, std::int64_t limit) {
    const auto value = number<std::uint64_t>();
    if (value > static_cast<std::uint64_t>(limit)) {
      damaged(fmt::format("it claims {} {}, and the limit is {}", value, what, limit));
    }
    return static_cast<std::int64_t>(value);
  }

  std::string text(std::uint64_t size) { return {reinterpret_cast<const char*>(take(size)), size}; }
  std::string name() { return text(count("bytes in a name", kMaxNameBytes)); }

  void check_kind() {
    if (file_.size() < 4 || text(4) != "GGUF") {
      const std::string_view start(reinterpret_cast<const char*>(file_.data()), file_.size());
      if (start.starts_with("version https://git-lfs")) {
        fail_input("{} is a Git LFS pointer, not the model; run `git lfs pull`", source_);
      }
      fail_input("{} is not a GGUF file: it {}; {}", source_,
                 file_.empty() ? "is empty" : "does not begin with 'GGUF'", kAgain);
    }
    const auto version = number<std::uint32_t>();
    if (version != 0 && (version & 0xffff) == 0) {
      fail_input("{} is big-endian; Graft reads little-endian GGUF", source_);
    }
    if (version != 2 && version != 3) {
      fail_input("{} is GGUF version {}; Graft reads versions 2 and 3", source_, version);
    }
  }

  void read_key() {
    std::string key = name();
    place_ = fmt::format("key '{:.200}'", key);
    GgufValue value;
    auto type = number<std::uint32_t>();
    value.is_array = type == kArray;
    if (value.is_array) type = number<std::uint32_t>();
    if (type == kArray) damaged(place_ + " nests arrays");
    if (type > static_cast<std::uint32_t>(GgufType::F64)) {
      damaged(fmt::format("{} has the unknown type {}", place_, type));
    }
    value.type = static_cast<GgufType>(type);
    const std::int64_t size = value.is_array ? count("values in " + place_, kMaxGgufValues) : 1;
    values_ += size;
    if (values_ > kMaxGgufValues) {
      damaged(fmt::format("its metadata has more values than the limit of {}", kMaxGgufValues));
    }
    if (value.type == GgufType::Text) {
      // Growing would hold the largest allowed list twice. Each text takes eight bytes or more.
      value.texts.reserve(std::min<std::size_t>(size, (file_.size() - at_) / 8));
    }
    for (std::int64_t i = 0; i < size; ++i) append_to(value);
    if (!header_.metadata.emplace(std::move(key), std::move(value)).second) {
      damaged(place_ + " appears twice");
    }
  }

  void append_to(GgufValue& value) {
    switch (value.type) {
      case GgufType::U8:
        return value.integers.push_back(number<std::uint8_t>());
      case GgufType::I8:
        return value.integers.push_back(number<std::int8_t>());
      case GgufType::U16:
        return value.integers.push_back(number<std::uint16_t>());
      case GgufType::I16:
        return value.integers.push_back(number<std::int16_t>());
      case GgufType::U32:
        return value.integers.push_back(number<std::uint32_t>());
      case GgufType::I32:
        return value.integers.push_back(number<std::int32_t>());
      case GgufType::U64:
      case GgufType::I64:
        return value.integers.push_back(number<std::int64_t>());
      case GgufType::Bool:
        return value.integers.push_back(number<std::uint8_t>() != 0 ? 1 : 0);
      case GgufType::F32:
        return value.reals.push_back(number<float>());
      case GgufType::F64:
        return value.reals.push_back(number<double>());
      case GgufType::Text:
        return value.texts.push_back(text(number<std::uint64_t>()));
    }
  }

  Placement read_entry() {
    GgufEntry entry{.name = name()};
    place_ = fmt::format("tensor '{:.200}'", entry.name);
    const auto dimensions = number<std::uint32_t>();
    if (dimensions > kMaxDimensions) {
      damaged(fmt::format("{} has {} dimensions", place_, dimensions));
    }
    std::int64_t values = 1;
    for (std::uint32_t i = 0; i < dimensions; ++i) {
      const auto size = number<std::uint64_t>();
      if (size > static_cast<std::uint64_t>(kMaxTensorValues / std::max<std::int64_t>(values, 1))) {
        damaged(place_ + " is impossibly large");
      }
      entry.shape.insert(entry.shape.begin(), static_cast<std::int64_t>(size));
      values *= entry.shape.front();
    }
    if (entry.shape.empty()) entry.shape = {1};
    const auto type = number<std::uint32_t>();
    entry.type = find_gguf_type(type);
    if (entry.type == nullptr) {
      fail_input("{}: {} has type number {}, which Graft does not know; use another quantisation",
                 source_, place_, type);
    }
    if (entry.shape.back() % entry.type->block_values != 0) {
      damaged(fmt::format("{} has rows of {} values, which are not whole {} blocks", place_,
                          entry.shape.back(), entry.type->name));
    }
    const std::uint64_t size = values / entry.type->block_values * entry.type->block_bytes;
    header_.tensors.push_back(std::move(entry));
    return {number<std::uint64_t>(), size, header_.tensors.size() - 1};
  }

  std::int64_t read_alignment() const {
    const auto found = header_.metadata.find("general.alignment");
    if (found == header_.metadata.end()) return 32;
    const std::vector<std::int64_t>& values = found->second.integers;
    if (values.size() != 1 || values[0] > kMaxAlignment ||
        !std::has_single_bit(static_cast<std::uint32_t>(std::max<std::int64_t>(values[0], 0)))) {
      damaged(fmt::format("'general.alignment' is not a power of two up to {}", kMaxAlignment));
    }
    return values[0];
  }

  void place(std::vector<Placement> placements) {
    const std::int64_t alignment = read_alignment();
    const std::size_t start = round_up(static_cast<std::int64_t>(at_), alignment);
    const std::span<const std::byte> data = file_.subspan(std::min(start, file_.size()));
    std::ranges::sort(placements, {},
                      [](const Placement& p) { return std::pair(p.offset, p.size); });
    const Placement* before = nullptr;
    for (const Placement& placement : placements) {
      GgufEntry& entry = header_.tensors[placement.entry];
      if (placement.offset > data.size() || placement.size > data.size() - placement.offset) {
        fail_input("{} is cut off or damaged: tensor '{:.200}' reaches beyond its {} bytes; {}",
                   source_, entry.name, file_.size(), kAgain);
      }
      if (placement.offset % alignment != 0) {
        damaged(fmt::format("tensor '{:.200}' is not aligned to {} bytes", entry.name, alignment));
      }
      if (before != nullptr && placement.offset < before->offset + before->size) {
        damaged(fmt::format("tensors '{:.200}' and '{:.200}' overlap",
                            header_.tensors[before->entry].name, entry.name));
      }
      entry.bytes = data.subspan(placement.offset, placement.size);
      before = &placement;
    }
  }

  std::span<const std::byte> file_;
  const std::string& source_;
  std::size_t at_ = 0;
  std::int64_t values_ = 0;
  /// The key or tensor last begun, for messages.
  std::string place_ = "its start";
  GgufHeader header_;
};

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
  GgufHeader header = HeaderParser(bytes, source).parse();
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
