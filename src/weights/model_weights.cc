#include "weights/model_weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/hash.h"
#include "families/gguf/family.h"
#include "platform/error.h"
#include "platform/mappings.h"
#include "tensor/scales.h"

namespace graft {

StoredTensor ModelContents::keep(std::vector<float> values, Shape shape) {
  const auto kept = std::make_shared<const std::vector<float>>(std::move(values));
  storage.push_back(kept);
  copied_bytes += storage_bytes(DType::F32, std::ssize(*kept));
  return StoredTensor::of(*kept, std::move(shape));
}

ModelSpec read_model_spec(const Path& path) {
  if (is_gguf_file(path)) return read_architecture(read_gguf_config(Gguf::open(path)).config).spec;
  return read_architecture(read_folder_config(path)).spec;
}

ModelWeights::ModelWeights(Path path, ModelContents contents)
    : path_(std::move(path)), contents_(std::move(contents)) {}

ModelWeights ModelWeights::open(const Path& path, Reporter& reporter) {
  if (!is_gguf_file(path)) return {path, read_folder(path, reporter)};
  auto file = std::make_shared<const Gguf>(Gguf::open(path));
  const Path first_shard = file->source();
  return {first_shard, read_gguf(std::move(file), reporter)};
}

const Safetensors& ModelWeights::files() const {
  ensure(contents_.files != nullptr, "a model in safetensors");
  return *contents_.files;
}

void ModelWeights::release_files() const {
  if (contents_.files != nullptr) contents_.files->release_pages();
  if (contents_.gguf != nullptr) contents_.gguf->release_pages();
}

void ModelWeights::check_unchanged() const {
  std::span<const MappedFile> files;
  if (contents_.files != nullptr) files = contents_.files->mapped_files();
  if (contents_.gguf != nullptr) files = contents_.gguf->mapped_files();
  for (const MappedFile& file : files) graft::check_unchanged(file);
}

std::vector<const StoredTensor*> ModelWeights::distinct_tensors() const {
  std::vector<const StoredTensor*> result;
  for (const ModuleTensors& module : contents_.tensors) {
    if (spec().tied_head && &module == &contents_.tensors.back()) continue;
    for (const StoredTensor& part : module.weights()) result.push_back(&part);
    if (module.bias) result.push_back(&*module.bias);
  }
  return result;
}

std::map<DType, Index> ModelWeights::type_counts() const {
  std::map<DType, Index> counts;
  for (const StoredTensor* tensor : distinct_tensors()) {
    counts[tensor->type] += element_count(tensor->shape);
  }
  return counts;
}

DType ModelWeights::main_type() const {
  const std::map<DType, Index> counts = type_counts();
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

bool ModelWeights::has_quantized_weights() const {
  return std::ranges::any_of(type_counts(),
                             [](const auto& entry) { return is_quantized(entry.first); });
}

DType ModelWeights::float_type() const {
  return has_quantized_weights() ? DType::BF16 : main_type();
}

Index ModelWeights::weight_bytes() const {
  Index bytes = 0;
  for (const StoredTensor* tensor : distinct_tensors()) bytes += total_bytes(*tensor);
  return bytes;
}

Index ModelWeights::parameter_count() const {
  Index count = 0;
  for (const StoredTensor* tensor : distinct_tensors()) count += element_count(tensor->shape);
  for (const ModuleSpec& module : modules()) count -= module.is_buffer ? module.out : 0;
  return count;
}

std::uint64_t ModelWeights::fingerprint() const {
  constexpr std::size_t kSampleBytes = 1024;
  check_unchanged();
  std::uint64_t hash = spec_fingerprint(spec());
  const auto add = [&](const StoredTensor& tensor) {
    const std::array facts = {static_cast<double>(tensor.type),
                              static_cast<double>(tensor.shape.front()),
                              static_cast<double>(tensor.shape.back())};
    hash = hash_bytes(std::as_bytes(std::span(facts)), hash);
    hash = hash_bytes(tensor.bytes.first(std::min(kSampleBytes, tensor.bytes.size())), hash);
  };
  for (const ModuleTensors& module : contents_.tensors) {
    if (spec().tied_head && &module == &contents_.tensors.back()) continue;
    // A sample of every expert would be tens of thousands of reads from the disk.
    add(module.weights().front());
    if (module.parts.size() > 1) add(module.parts.back());
    if (module.bias) add(*module.bias);
  }
  return hash;
}

bool same_values(const StoredTensor& left, const StoredTensor& right) {
  if (left.shape != right.shape) return false;
  if (left.type == right.type && left.self_contained()) {
    return left.bytes.data() == right.bytes.data() ||
           std::memcmp(left.bytes.data(), right.bytes.data(), left.bytes.size()) == 0;
  }
  std::vector<float> left_row(left.row_length());
  std::vector<float> right_row(left.row_length());
  for (Index row = 0; row < left.row_count(); ++row) {
    left.decode_rows(row, left_row);
    right.decode_rows(row, right_row);
    if (left_row != right_row) return false;
  }
  return true;
}

}  // namespace graft
