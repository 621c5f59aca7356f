#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/hash.h"

namespace graft {
namespace {

Config read_config(const Path& folder) {
  std::error_code ignored;
  const Path file = folder / "config.json";
  if (!exists(file, ignored) && exists(folder / "adapter_config.json", ignored)) {
    fail_input("{} is an adapter, not a model; name its base model and pass it with --adapter",
               folder.string());
  }
  return Config::read(file);
}

// Hands out each of a model's tensors once, under whatever prefix it was saved.
class TensorFinder {
 public:
  TensorFinder(const Safetensors& files, const Path& folder) : files_(files), folder_(folder) {
    for (const std::string& name : files.names()) {
      const auto [entry, fresh] = remaining_.emplace(bare_name(name), name);
      if (!fresh) {
        fail_input("{}: tensors '{:.200}' and '{:.200}' are the same weight; keep one of them",
                   folder_.string(), entry->second, name);
      }
    }
  }

  bool has(const std::string& name) const { return remaining_.contains(bare_name(name)); }

  StoredTensor take(const std::string& name, const Shape& shape) {
    const auto found = remaining_.find(bare_name(name));
    if (found == remaining_.end()) {
      fail_input(
          "{} has no tensor '{}', which its config.json calls for; check that the config and the "
          "weights are of the same language model",
          folder_.string(), name);
    }
    StoredTensor tensor = files_.get(found->second);
    if (tensor.shape != shape) {
      fail_input(
          "{}: tensor '{}' has shape {}, but config.json calls for {}; check that the config and "
          "the weights are of the same model",
          folder_.string(), found->second, format_shape(tensor.shape), format_shape(shape));
    }
    remaining_.erase(found);
    return tensor;
  }

  std::vector<std::string> remaining() const {
    std::vector<std::string> names;
    names.reserve(remaining_.size());
    for (const auto& entry : remaining_) names.push_back(entry.second);
    std::ranges::sort(names);
    return names;
  }

 private:
  const Safetensors& files_;
  const Path& folder_;
  std::map<std::string, std::string, std::less<>> remaining_;
};

std::string weight_name(const ModuleSpec& module) { return module.name + ".weight"; }

void report_unread(const Checkpoint& model, Reporter& reporter) {
  std::vector<std::string> surprising;
  for (const std::string& name : model.unread()) {
    // A wrapper's vision tower is expected; a stray tensor in the text model's blocks is not.
    const bool is_vision = !model.wrapper().empty() && !bare_name(name).starts_with("layers.");
    if (!is_vision && !is_derived_tensor(name)) surprising.push_back(name);
  }
  if (!model.wrapper().empty()) {
    reporter.notice(fmt::format("using the {} text model of this {} checkpoint, without images",
                                model.family(), model.wrapper()));
  }
  if (!surprising.empty()) {
    reporter.warning(fmt::format(
        "{}: config.json has no use for {} of the tensors, such as '{:.200}'; `graft inspect` "
        "lists them",
        model.folder().string(), surprising.size(), surprising.front()));
  }
}

class Hasher {
 public:
  void add(std::span<const std::byte> bytes) { state_ = hash_bytes(bytes, state_); }

  template <class... Numbers>
  void add_numbers(Numbers... numbers) {
    const std::array values = {static_cast<double>(numbers)...};
    add(std::as_bytes(std::span(values)));
  }

  // Sizes and biases show in the tensors.
  void add(const AttentionSpec& spec) {
    add_numbers(spec.heads, spec.scale, spec.window, spec.rope);
  }
  void add(const DenseFeedForwardSpec& spec) { add_numbers(spec.function); }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

}  // namespace

ModelSpec read_model_spec(const Path& folder) {
  return read_architecture(read_config(folder)).spec;
}

Checkpoint::Checkpoint(Path folder, Config config)
    : folder_(std::move(folder)),
      config_(std::move(config)),
      architecture_(read_architecture(config_)),
      files_(Safetensors::open_model(folder_)) {}

Checkpoint Checkpoint::open(const Path& folder, Reporter& reporter) {
  Checkpoint model(folder, read_config(folder));
  model.read_tensors(reporter);
  report_unread(model, reporter);
  if (model.config_.is_set("auto_map")) {
    reporter.warning(
        fmt::format("{}: 'auto_map' names Python code, which is not run; this is read as plain {}",
                    model.config_.source(), model.family()));
  }
  return model;
}

void Checkpoint::read_tensors(Reporter& reporter) {
  TensorFinder finder(files_, folder_);
  const ModuleSpec& embedding = modules().front();
  const ModuleSpec& head = modules().back();
  bool& tied = architecture_.spec.tied_head;

  for (const ModuleSpec& module : modules()) {
    ModuleTensors tensors;
    // A tied weight may be saved under either name, or both.
    const bool shared = tied && !finder.has(weight_name(module));
    if (shared && &module == &head) {
      tensors.weight = tensors_.front().weight;
    } else {
      const bool as_head = shared && &module == &embedding && finder.has(weight_name(head));
      tensors.weight = finder.take(weight_name(as_head ? head : module), module.weight_shape());
    }
    if (module.has_bias) tensors.bias = finder.take(module.name + ".bias", {module.out});
    tensors_.push_back(std::move(tensors));
  }
  unread_ = finder.remaining();

  if (tied && !same_values(tensors_.front().weight, tensors_.back().weight)) {
    tied = false;
    reporter.notice("config.json ties the head to the embedding, but they differ; using both");
  }
  if (tied) tensors_.back() = tensors_.front();
}

std::vector<const StoredTensor*> Checkpoint::distinct_tensors() const {
  std::vector<const StoredTensor*> result;
  for (const ModuleTensors& module : tensors_) {
    if (spec().tied_head && &module == &tensors_.back()) continue;
    result.push_back(&module.weight);
    if (module.bias) result.push_back(&*module.bias);
  }
  return result;
}

DType Checkpoint::float_type() const {
  std::map<DType, Index> counts;
  for (const StoredTensor* tensor : distinct_tensors()) {
    counts[tensor->type] += element_count(tensor->shape);
  }
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

Index Checkpoint::weight_bytes() const {
  Index bytes = 0;
  for (const StoredTensor* tensor : distinct_tensors()) bytes += std::ssize(tensor->bytes);
  return bytes;
}

Index Checkpoint::parameter_count() const {
  Index count = 0;
  for (const StoredTensor* tensor : distinct_tensors()) count += element_count(tensor->shape);
  return count;
}

std::uint64_t Checkpoint::fingerprint() const {
  constexpr std::size_t kSampleBytes = 1024;
  Hasher hasher;
  hasher.add_numbers(spec().max_positions, spec().tied_head, spec().norm.epsilon);
  for (const auto& table : spec().rope_frequencies) hasher.add(std::as_bytes(std::span(table)));
  for (const BlockSpec& block : spec().blocks) {
    std::visit([&](const auto& mixer) { hasher.add(mixer); }, block.mixer);
    std::visit([&](const auto& layer) { hasher.add(layer); }, block.feed_forward);
  }
  for (const StoredTensor* tensor : distinct_tensors()) {
    hasher.add_numbers(tensor->type, tensor->shape.front(), tensor->shape.back());
    hasher.add(tensor->bytes.first(std::min(kSampleBytes, tensor->bytes.size())));
  }
  return hasher.value();
}

bool same_values(const StoredTensor& left, const StoredTensor& right) {
  if (left.shape != right.shape) return false;
  if (left.type == right.type) {
    return left.bytes.data() == right.bytes.data() ||
           std::memcmp(left.bytes.data(), right.bytes.data(), left.bytes.size()) == 0;
  }
  constexpr Index kPiece = 4096;
  const Index count = element_count(left.shape);
  const auto piece = [&](const StoredTensor& tensor, Index first) {
    std::array<float, kPiece> values{};
    decode_values(tensor.type, tensor.bytes.data() + storage_bytes(tensor.type, first),
                  std::span(values).first(std::min(kPiece, count - first)));
    return values;
  };
  for (Index first = 0; first < count; first += kPiece) {
    if (piece(left, first) != piece(right, first)) return false;
  }
  return true;
}

}  // namespace graft
