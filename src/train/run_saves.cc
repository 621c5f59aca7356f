#include "train/run_saves.h"

#include "base/error.h"
#include "formats/write_safetensors.h"
#include "model/adapter_order.h"

namespace graft {
namespace {

constexpr const char* kMomentsFile = "optimizer.safetensors";

TensorSource read_whole_moments(const Path& file, Quantity quantity) {
  const auto saved = std::make_shared<const Safetensors>(Safetensors::open_file(file));
  return [saved, file, quantity](const TrainedTensor& tensor) {
    saved->release_pages();
    const std::string name = tensor.name + std::string(suffix_of(quantity));
    const StoredTensor moment = saved->get(name);
    if (moment.shape != tensor.shape) {
      fail_input("{}: {} has the shape {}, not {}", file.string(), name, format_shape(moment.shape),
                 format_shape(tensor.shape));
    }
    return LazyTensor::of(moment);
  };
}

}  // namespace

RunSaves::RunSaves(World& world, RunFolder& folder, const TrainedTensors& tensors,
                   Parameters& parameters, ResultDetails details)
    : world_(world),
      folder_(folder),
      tensors_(tensors),
      parameters_(parameters),
      details_(std::move(details)) {}

DType RunSaves::result_type() const {
  return tensors_.adapter() != nullptr ? DType::F32 : details_.base.float_type();
}

void RunSaves::check_space(Reporter& reporter) const {
  const Index count = tensors_.value_count();
  const bool adapter_beside = tensors_.adapter() != nullptr && !world_.group().alone();
  const Index copies = std::ssize(parameters_.quantities()) + (adapter_beside ? 1 : 0);
  folder_.check_space(copies * float_bytes(DType::F32, count), float_bytes(result_type(), count),
                      reporter);
}

TensorSource RunSaves::values_at(std::int64_t step) const {
  const Path save = folder_.save_path(step);
  if (step > 0 && holds_shards(save)) return read_shards(save, Quantity::Value);
  // Any other save is what the run opened.
  return [this](const TrainedTensor& tensor) { return tensors_.starting_values(tensor); };
}

void RunSaves::read_moments(std::int64_t step) {
  const Path save = folder_.save_path(step);
  for (const Quantity moment : parameters_.quantities().subspan(1)) {
    parameters_.read(moment, holds_shards(save) ? read_shards(save, moment)
                                                : read_whole_moments(save / kMomentsFile, moment));
  }
}

void RunSaves::save(std::int64_t step) try {
  const RankGroup& all = world_.group();
  const Path draft = folder_.draft_path(step);
  world_.on_leader([&] { folder_.begin_save(step); });
  world_.together(
      [&] { all.alone() ? write_whole_save(draft) : write_shard(draft, all, parameters_); });
  world_.on_leader([&] {
    if (!all.alone() && tensors_.adapter() != nullptr) {
      write_weights(draft, DType::F32, read_shards(draft, Quantity::Value));
    } else if (!all.alone()) {
      details_.usage.write(draft);
    }
    folder_.commit_save(step);
  });
} catch (...) {
  if (world_.leads()) folder_.discard_draft(step);
  throw;
}

void RunSaves::write_whole_save(const Path& draft) const {
  write_weights(draft, DType::F32, parameters_.whole(Quantity::Value));
  std::vector<TensorSource> sources;
  std::vector<OutputTensor> moments;
  for (const Quantity moment : parameters_.quantities().subspan(1)) {
    const TensorSource& source = sources.emplace_back(parameters_.whole(moment));
    for (const TrainedTensor& tensor : tensors_.all()) {
      moments.push_back({tensor.name + std::string(suffix_of(moment)), source(tensor)});
    }
  }
  if (!moments.empty()) write_safetensors(draft / kMomentsFile, moments);
}

void RunSaves::write_result(std::int64_t step) {
  world_.on_leader([&] {
    write_weights(folder_.path(), result_type(),
                  world_.group().alone() ? parameters_.whole(Quantity::Value) : values_at(step));
  });
}

void RunSaves::write_weights(const Path& folder, DType type, const TensorSource& values) const {
  const Checkpoint& base = details_.base;
  details_.usage.write(folder);
  if (tensors_.adapter() != nullptr) {
    write_adapter(adapter_in_model_order(tensors_.as_adapter(values), base), base,
                  details_.base_name, folder);
  } else {
    write_checkpoint(base, tensors_.as_model(values), type, details_.usage.record.stop_tokens,
                     folder);
  }
}

}  // namespace graft
