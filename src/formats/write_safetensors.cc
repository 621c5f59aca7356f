#include "formats/write_safetensors.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "base/json.h"
#include "formats/model_files.h"
#include "formats/safetensors.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

using Metadata = std::map<std::string, std::string>;
using TensorList = std::vector<const OutputTensor*>;

// Appending to an object's underlying vector skips a linear search for each name.
Json::object_t::Container& members(Json& object) { return object.get_ref<Json::object_t&>(); }

std::span<const std::byte> bytes_of(const IntegerVector& vector) {
  return std::as_bytes(std::span(vector.values));
}

std::string make_header(const TensorList& tensors, const Metadata& metadata,
                        std::span<const IntegerVector> integers) {
  Json header = Json::object();
  members(header).reserve(tensors.size() + 1);
  if (!metadata.empty()) members(header).emplace_back(kMetadataKey, metadata);
  std::set<std::string_view> names = {kMetadataKey};
  Index end = 0;
  const auto add = [&](const std::string& name, std::string_view type, const Shape& shape,
                       Index bytes) {
    ensure(names.insert(name).second, "tensors to write to have distinct names");
    members(header).emplace_back(
        name, Json{{"dtype", type}, {"shape", shape}, {"data_offsets", {end, end + bytes}}});
    end += bytes;
  };
  for (const IntegerVector& vector : integers) {
    add(vector.name, "I64", {std::ssize(vector.values)}, std::ssize(bytes_of(vector)));
  }
  for (const OutputTensor* tensor : tensors) {
    ensure(!is_quantized(tensor->file_type), "safetensors to be written in a float type");
    add(tensor->name, dtype_name(tensor->file_type), tensor->values.shape, tensor->bytes());
  }
  std::string text = dump_json(header);
  text.resize(round_up(std::ssize(text), 8), ' ');
  return text;
}

void write_one_file(const Path& path, TensorList tensors, const Metadata& metadata,
                    TensorWriter& writer, std::span<const IntegerVector> integers = {}) {
  // Wide types go first, which aligns every tensor to its element.
  std::ranges::sort(tensors, {}, [](const OutputTensor* tensor) {
    return std::tuple(-storage_bytes(tensor->file_type, 1), dtype_name(tensor->file_type),
                      std::string_view(tensor->name));
  });
  const std::string header = make_header(tensors, metadata, integers);
  const std::uint64_t length = header.size();
  AtomicFile file(path);
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(header);
  for (const IntegerVector& vector : integers) file.write(bytes_of(vector));
  for (const OutputTensor* tensor : tensors) writer.write(*tensor, file);
  file.commit();
}

std::vector<TensorList> cut_into_shards(std::span<const OutputTensor> tensors, Index shard_bytes) {
  std::vector<TensorList> shards(1);
  Index filled = 0;
  for (const OutputTensor& tensor : tensors) {
    if (filled > 0 && tensor.bytes() > shard_bytes - filled) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(&tensor);
    filled += tensor.bytes();
  }
  return shards;
}

}  // namespace

void write_safetensors(const Path& file, std::span<const OutputTensor> tensors,
                       const Metadata& metadata) {
  TensorList list;
  for (const OutputTensor& tensor : tensors) list.push_back(&tensor);
  TensorWriter writer;
  write_one_file(file, list, metadata, writer);
}

void write_model_weights(const Path& folder, std::span<const OutputTensor> tensors,
                         Index shard_bytes, TensorWriter& writer,
                         std::span<const IntegerVector> integers) {
  const Metadata metadata = {{"format", "pt"}};
  const std::vector<TensorList> shards = cut_into_shards(tensors, shard_bytes);
  if (shards.size() == 1) {
    return write_one_file(folder / kWeightsFile, shards[0], metadata, writer, integers);
  }
  Index total = total_bytes(tensors);
  Json places = Json::object();
  members(places).reserve(tensors.size());
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_one_file(folder / name, shards[i], metadata, writer, integers);
    for (const IntegerVector& vector : std::exchange(integers, {})) {
      members(places).emplace_back(vector.name, name);
      total += std::ssize(bytes_of(vector));
    }
    for (const OutputTensor* tensor : shards[i]) members(places).emplace_back(tensor->name, name);
  }
  const Json index = {{"metadata", {{"total_size", total}}}, {"weight_map", places}};
  write_file_atomically(folder / kWeightsIndexFile, dump_json(index, 2) + "\n");
}

bool is_weights_file(std::string_view name) {
  return name == kWeightsFile || name == kWeightsIndexFile ||
         (name.starts_with("model-") && name.ends_with(".safetensors") &&
          name.find("-of-") != std::string_view::npos && name.find('/') == std::string_view::npos);
}

}  // namespace graft
