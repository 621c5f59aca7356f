#include "formats/gguf_header.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/units.h"
#include "formats/gguf.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::uint32_t kArray = 9;
constexpr std::uint64_t kMaxNameBytes = 65535;
constexpr std::uint32_t kMaxDimensions = 4;
constexpr std::int64_t kMaxTensorValues = std::int64_t{1} << 48;
constexpr std::int64_t kMaxAlignment = 1 << 20;
constexpr std::string_view kAgain = "download or copy it again";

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

}  // namespace

GgufHeader parse_gguf_header(std::span<const std::byte> file, const std::string& source) {
  return HeaderParser(file, source).parse();
}

}  // namespace graft
