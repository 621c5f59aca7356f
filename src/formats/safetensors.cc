#include "formats/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <set>
#include <utility>

#include "base/json.h"
#include "base/paths.h"
#include "formats/model_files.h"
#include "platform/error.h"

namespace graft {
namespace {

static_assert(std::endian::native == std::endian::little, "values are used as they are stored");

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::string_view kFetchAgain = "download or copy it again";

/// 0 for a type that the format does not define.
int element_bits(std::string_view type) {
  constexpr auto kBits = std::to_array<std::pair<std::string_view, int>>(
      {{"F32", 32},    {"BF16", 16},       {"F16", 16},        {"F64", 64},    {"C64", 64},
       {"I64", 64},    {"U64", 64},        {"I32", 32},        {"U32", 32},    {"I16", 16},
       {"U16", 16},    {"I8", 8},          {"U8", 8},          {"BOOL", 8},    {"F8_E4M3", 8},
       {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"F6_E2M3", 6},
       {"F6_E3M2", 6}, {"F4", 4}});
  for (const auto& [name, bits] : kBits) {
    if (name == type) return bits;
  }
  return 0;
}

std::string_view header_text(std::span<const std::byte> bytes, const std::string& source) {
  const std::string_view file(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (file.starts_with("version https://git-lfs")) {
    fail_input("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
               source);
  }
  if (file.size() <= kLengthBytes) {
    fail_input("{} is cut off: it has only {} bytes; {}", source, file.size(), kFetchAgain);
  }
  if (file[kLengthBytes] != '{') {
    if (file.starts_with("GGUF")) refuse_gguf(source);
    fail_input("{} is not a safetensors file: it does not begin with a JSON header", source);
  }
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > kMaxSafetensorsHeaderBytes) {
    fail_input("{} declares a header of {} bytes, beyond the limit of {}; {}", source, length,
               kMaxSafetensorsHeaderBytes, kFetchAgain);
  }
  if (length > file.size() - kLengthBytes) {
    fail_input("{} is cut off: it ends inside its header; {}", source, kFetchAgain);
  }
  return file.substr(kLengthBytes, length);
}

// The parser keeps only the last of two equal keys, so they are sought in the (valid) text.
void refuse_repeated_names(std::string_view text, std::size_t distinct, const std::string& source) {
  std::vector<std::string_view> keys;
  std::string_view last_string;
  int depth = 1;
  for (std::size_t i = 1; depth > 0; ++i) {
    if (text[i] == '"') {
      const std::size_t begin = i++;
      while (text[i] != '"') i += text[i] == '\\' ? 2 : 1;
      last_string = text.substr(begin, i + 1 - begin);
    } else if (text[i] == '{' || text[i] == '}') {
      depth += text[i] == '{' ? 1 : -1;
    } else if (text[i] == ':' && depth == 1) {
      keys.push_back(last_string);
    }
  }
  if (keys.size() == distinct) return;
  std::set<std::string> seen;
  for (const std::string_view key : keys) {
    const auto [name, is_new] = seen.insert(parse_json(key, source).get<std::string>());
    if (!is_new) fail_input("{}: the header lists '{:.200}' twice", source, *name);
  }
}

std::vector<std::int64_t> read_counts(const Json& tensor, const char* field,
                                      const std::string& where) {
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && std::in_range<std::int64_t>(value.get<std::uint64_t>());
  };
  const auto list = tensor.find(field);
  if (list == tensor.end() || !list->is_array() || list->size() > kMaxTensorRank ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    fail_input("{}: '{}' must be a list of at most {} whole numbers from 0 to 2^63 - 1", where,
               field, kMaxTensorRank);
  }
  return list->get<std::vector<std::int64_t>>();
}

/// What the header says of one tensor, consistent in itself.
struct Declared {
  std::string_view name;
  std::string type;
  Shape shape;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

Declared read_declared(const std::string& name, const Json& tensor, const std::string& source) {
  const std::string where = fmt::format("{}: tensor '{:.200}'", source, name);
  const auto type = tensor.find("dtype");
  if (type == tensor.end() || !type->is_string()) fail_input("{} has no 'dtype'", where);
  Declared declared{name, type->get<std::string>(), read_counts(tensor, "shape", where)};
  std::int64_t bits = element_bits(declared.type);
  if (bits == 0) fail_input("{} has the unknown type '{:.200}'", where, declared.type);

  const std::vector<std::int64_t> offsets = read_counts(tensor, "data_offsets", where);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail_input("{}: 'data_offsets' must be a start and an end, in that order", where);
  }
  declared.begin = offsets[0];
  declared.end = offsets[1];

  // Sizes of 0 are left out, so that no product of some of the sizes can overflow later.
  for (const std::int64_t size : declared.shape) {
    if (size > 0 && __builtin_mul_overflow(bits, size, &bits)) {
      fail_input("{}: the size of shape {} overflows", where, format_shape(declared.shape));
    }
  }
  if (element_count(declared.shape) == 0) bits = 0;
  if (bits % 8 != 0 || bits / 8 != declared.end - declared.begin) {
    fail_input("{}: {} of shape {} takes {} bytes, but its offsets span {}", where, declared.type,
               format_shape(declared.shape), static_cast<double>(bits) / 8,
               declared.end - declared.begin);
  }
  return declared;
}

/// The format has every byte of the data belong to exactly one tensor.
void check_layout(std::vector<Declared>& tensors, std::int64_t data_bytes,
                  const std::string& source) {
  std::ranges::sort(tensors, {}, [](const Declared& one) { return std::pair(one.begin, one.end); });
  std::int64_t covered = 0;
  std::string_view previous;
  for (const Declared& tensor : tensors) {
    if (tensor.end > data_bytes) {
      fail_input("{} is cut off: tensor '{:.200}' ends at byte {} of the data, which has {}; {}",
                 source, tensor.name, tensor.end, data_bytes, kFetchAgain);
    }
    if (tensor.begin < covered) {
      fail_input("{}: tensors '{:.200}' and '{:.200}' overlap", source, previous, tensor.name);
    }
    if (tensor.begin > covered) {
      fail_input("{}: the {} bytes before tensor '{:.200}' belong to no tensor", source,
                 tensor.begin - covered, tensor.name);
    }
    covered = tensor.end;
    previous = tensor.name;
  }
  if (covered < data_bytes) {
    fail_input("{}: the last {} bytes belong to no tensor; {}", source, data_bytes - covered,
               kFetchAgain);
  }
}

std::map<std::string, std::string> read_metadata(const Json& metadata, const std::string& source) {
  std::map<std::string, std::string> result;
  if (metadata.is_null()) return result;
  const auto is_string = [](const Json& value) { return value.is_string(); };
  if (!metadata.is_object() || !std::all_of(metadata.begin(), metadata.end(), is_string)) {
    fail_input("{}: '{}' must map names to strings", source, kMetadataKey);
  }
  for (const auto& [key, value] : metadata.get_ref<const Json::object_t&>()) {
    result.emplace(key, value.get<std::string>());
  }
  return result;
}

}  // namespace

Safetensors Safetensors::open_file(const Path& file, FileAccess access) {
  Safetensors result;
  result.name_ = file;
  result.add(result.files_.emplace_back(file, access).bytes(), file);
  return result;
}

Safetensors Safetensors::open_model(const Path& folder) {
  std::error_code error;
  if (!is_directory(folder, error)) fail_input("{} is not a model's folder", folder.string());
  if (is_present(folder / kWeightsFile)) return open_file(folder / kWeightsFile);
  const Path index = folder / kWeightsIndexFile;
  if (!is_present(index)) refuse_missing_weights(folder.string(), list_model_folder(folder));

  Safetensors result;
  result.name_ = folder;
  for (const auto& [shard, tensors] : read_weights_index(index)) {
    if (!exists(folder / shard, error)) {
      fail_input("{} lists the shard {:.200}, which is missing; download or copy it",
                 index.string(), shard);
    }
    result.add(result.files_.emplace_back(folder / shard).bytes(), folder / shard);
    for (const std::string& name : tensors) {
      const auto entry = result.entries_.find(name);
      if (entry == result.entries_.end() || entry->second.source + 1 != result.sources_.size()) {
        fail_input(
            "{} puts tensor '{:.200}' in {}, which does not hold it; the index and the shards "
            "must come from one save",
            index.string(), name, shard);
      }
    }
  }
  return result;
}

Safetensors Safetensors::parse(std::span<const std::byte> bytes, const std::string& source) {
  Safetensors result;
  result.name_ = source;
  result.add(bytes, source);
  return result;
}

void Safetensors::add(std::span<const std::byte> bytes, const std::string& source) {
  const std::string_view text = header_text(bytes, source);
  const Json header = parse_json(text, source);
  refuse_repeated_names(text, header.size(), source);

  std::vector<Declared> tensors;
  for (const auto& [name, value] : header.get_ref<const Json::object_t&>()) {
    if (name == kMetadataKey) {
      metadata_.merge(read_metadata(value, source));
    } else {
      tensors.push_back(read_declared(name, value, source));
    }
  }
  const std::span<const std::byte> data = bytes.subspan(kLengthBytes + text.size());
  check_layout(tensors, std::ssize(data), source);

  for (Declared& tensor : tensors) {
    const auto [entry, is_new] = entries_.emplace(
        tensor.name, Entry{std::move(tensor.type), std::move(tensor.shape),
                           data.subspan(tensor.begin, tensor.end - tensor.begin), sources_.size()});
    if (!is_new) {
      fail_input("tensor '{:.200}' is in both {} and {}; the shards must come from one save",
                 tensor.name, sources_[entry->second.source], source);
    }
  }
  sources_.push_back(source);
}

std::vector<std::string> Safetensors::names() const {
  std::vector<std::string> result;
  result.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) result.push_back(name);
  return result;
}

RawTensor Safetensors::get_raw(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail_input("{} has no tensor '{}'", name_, name);
  const Entry& entry = found->second;
  return {name, sources_[entry.source], entry.type, entry.shape, entry.bytes};
}

StoredTensor RawTensor::as_floats() const {
  for (const DType known : {DType::F32, DType::F16, DType::BF16}) {
    if (type == dtype_name(known)) return {known, shape, bytes};
  }
  fail_input("{}: tensor '{:.200}' is {}, which is not supported; use an F32, F16 or BF16 release",
             source, name, type);
}

}  // namespace graft
