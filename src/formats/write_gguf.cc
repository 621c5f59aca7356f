#include "formats/write_gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "formats/gguf_types.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::uint32_t kVersion = 3;
constexpr std::uint32_t kArrayType = 9;
/// What readers assume without "general.alignment".
constexpr Index kAlignment = 32;

std::size_t integer_bytes(GgufType type) {
  if (type == GgufType::U64 || type == GgufType::I64) return 8;
  if (type == GgufType::U32 || type == GgufType::I32) return 4;
  return type == GgufType::U16 || type == GgufType::I16 ? 2 : 1;
}

template <class Number>
void put(Number number, std::string& bytes, std::size_t size = sizeof(Number)) {
  bytes.append(std::bit_cast<std::array<char, sizeof(Number)>>(number).data(), size);
}

void put_text(std::string_view text, std::string& bytes) {
  put<std::uint64_t>(text.size(), bytes);
  bytes += text;
}

void put_value(const GgufValue& value, std::string& bytes) {
  const std::size_t count = value.integers.size() + value.reals.size() + value.texts.size();
  ensure(value.is_array || count == 1, "a key that is no array to have one value");
  if (value.is_array) put(kArrayType, bytes);
  put(static_cast<std::uint32_t>(value.type), bytes);
  if (value.is_array) put<std::uint64_t>(count, bytes);
  for (const std::int64_t integer : value.integers) put(integer, bytes, integer_bytes(value.type));
  for (const double real : value.reals) {
    if (value.type == GgufType::F32) {
      put(static_cast<float>(real), bytes);
    } else {
      put(real, bytes);
    }
  }
  for (const std::string& text : value.texts) put_text(text, bytes);
}

std::vector<std::string_view> keys_to_write(const GgufMetadata& metadata) {
  std::vector<std::string_view> keys;
  for (const auto& [key, value] : metadata) {
    if (key != "general.alignment" && !key.starts_with("split.")) keys.emplace_back(key);
  }
  // Readers that stream a header need the architecture to know the other keys.
  std::ranges::stable_partition(keys, [](auto key) { return key.starts_with("general."); });
  return keys;
}

std::string make_header(const GgufMetadata& metadata, std::span<const OutputTensor> tensors) {
  const std::vector<std::string_view> keys = keys_to_write(metadata);
  std::string bytes = "GGUF";
  put(kVersion, bytes);
  put<std::uint64_t>(tensors.size(), bytes);
  put<std::uint64_t>(keys.size(), bytes);
  for (const std::string_view key : keys) {
    put_text(key, bytes);
    put_value(metadata.find(key)->second, bytes);
  }
  std::set<std::string_view> names;
  Index offset = 0;
  for (const OutputTensor& tensor : tensors) {
    const GgufTensorType* type = find_gguf_type(tensor.file_type);
    ensure(type != nullptr && names.insert(tensor.name).second,
           "tensors to write to have distinct names, and types that GGUF knows");
    const Shape& shape = tensor.values.shape;
    put_text(tensor.name, bytes);
    put<std::uint32_t>(shape.size(), bytes);
    for (auto size = shape.rbegin(); size != shape.rend(); ++size) put(*size, bytes);
    put(type->id, bytes);
    put(offset, bytes);
    offset += round_up(tensor.bytes(), kAlignment);
  }
  bytes.resize(round_up(std::ssize(bytes), kAlignment));
  return bytes;
}

}  // namespace

void write_gguf(const GgufMetadata& metadata, std::span<const OutputTensor> tensors,
                TensorWriter& writer, AtomicFile& file) {
  file.write(make_header(metadata, tensors));
  for (const OutputTensor& tensor : tensors) {
    writer.write(tensor, file);
    file.write(std::string(round_up(tensor.bytes(), kAlignment) - tensor.bytes(), '\0'));
  }
}

Index gguf_file_bytes(const GgufMetadata& metadata, std::span<const OutputTensor> tensors) {
  Index bytes = std::ssize(make_header(metadata, tensors));
  for (const OutputTensor& tensor : tensors) bytes += round_up(tensor.bytes(), kAlignment);
  return bytes;
}

}  // namespace graft
