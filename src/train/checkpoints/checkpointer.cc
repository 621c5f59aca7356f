#include "train/checkpoints/checkpointer.h"

#include "base/staged_folder.h"
#include "export/keeping_type.h"
#include "formats/write_safetensors.h"
#include "model/adapter_order.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr const char* kOptimizerFile = "optimizer.safetensors";

TensorSource read_whole_state(const Path& file, std::string_view state) {
  const auto saved = std::make_shared<const Safetensors>(Safetensors::open_file(file));
  return [saved, file, suffix = suffix_of(state)](const TrainedTensor& tensor) {
    saved->release_pages();
    const std::string name = tensor.name + suffix;
    const StoredTensor moment = saved->get(name);
    if (moment.shape != tensor.shape) {
      fail_input("{}: {} has the shape {}, not {}", file.string(), name, format_shape(moment.shape),
                 format_shape(tensor.shape));
    }
    return LazyTensor::of(moment);
  };
}

}  // namespace

Checkpointer::Checkpointer(World& world, RunFolder& folder, const TrainedTensors& tensors,
                           ParameterGroup& parameters, ResultDetails details)
    : world_(world),
      folder_(folder),
      tensors_(tensors),
      parameters_(parameters),
      details_(std::move(details)) {}

void Checkpointer::check_space(Optimizer optimizer, std::optional<std::int64_t> checkpoints,
                               Reporter& reporter) const {
  // A model's result is in f32 too, if no narrower type keeps the fine-tune.
  const Index bytes = float_bytes(DType::F32, tensors_.value_count());
  const bool adapter_beside = tensors_.adapter() != nullptr && !world_.group().alone();
  const Index copies =
      1 + std::ssize(update_rule(optimizer).state_names()) + (adapter_beside ? 1 : 0);
  folder_.check_space(copies * bytes, bytes, checkpoints, reporter);
}

TensorSource Checkpointer::values_at(std::int64_t step) const {
  const Path checkpoint = folder_.checkpoint_path(step);
  if (step > 0 && holds_shards(checkpoint)) return read_shards(checkpoint, kValues);
  // Any other checkpoint is what the run opened.
  return [this](const TrainedTensor& tensor) { return tensors_.starting_values(tensor); };
}

void Checkpointer::restore(std::int64_t step) {
  parameters_.read(kValues, values_at(step));
  if (step == 0) return;
  const Path checkpoint = folder_.checkpoint_path(step);
  for (const std::string& moment : parameters_.names()) {
    if (moment == kValues) continue;
    parameters_.read(moment, holds_shards(checkpoint)
                                 ? read_shards(checkpoint, moment)
                                 : read_whole_state(checkpoint / kOptimizerFile, moment));
  }
}

void Checkpointer::save(std::int64_t step) try {
  world_.together([&] { write_part(step); });
  world_.on_leader([&] { commit(step); });
} catch (...) {
  drafted_step_.reset();
  if (world_.leads()) folder_.discard_draft(step);
  throw;
}

void Checkpointer::write_part(std::int64_t step) {
  if (drafted_step_ == step) return;
  const RankGroup& all = world_.group();
  const Path draft = folder_.draft_path(step);
  folder_.begin_checkpoint(step);
  all.alone() ? write_whole_checkpoint(draft) : write_shard(draft, all, parameters_);
  drafted_step_ = step;
}

bool Checkpointer::write_part_if_finite(std::int64_t step) {
  if (!parameters_.host_values_are_finite()) return false;
  write_part(step);
  return true;
}

bool Checkpointer::has_all_parts(std::int64_t step) const {
  return world_.group().alone() || holds_all_shards(folder_.draft_path(step), world_.group().size);
}

void Checkpointer::commit(std::int64_t step) {
  const Path draft = folder_.draft_path(step);
  if (!world_.group().alone() && tensors_.adapter() != nullptr) {
    write_weights(draft, DType::F32, read_shards(draft, kValues));
  } else if (!world_.group().alone()) {
    details_.usage.write(draft);
  }
  folder_.commit_checkpoint(step);
}

void Checkpointer::write_whole_checkpoint(const Path& draft) const {
  write_weights(draft, DType::F32, parameters_.whole(kValues));
  std::vector<TensorSource> sources;
  std::vector<OutputTensor> moments;
  for (const std::string& moment : parameters_.names()) {
    if (moment == kValues) continue;
    const TensorSource& source = sources.emplace_back(parameters_.whole(moment));
    for (const TrainedTensor& tensor : tensors_.all()) {
      moments.push_back({tensor.name + suffix_of(moment), source(tensor)});
    }
  }
  if (!moments.empty()) write_safetensors(draft / kOptimizerFile, moments);
}

void Checkpointer::write_result(std::int64_t step, Reporter& reporter) {
  const TensorSource values = world_.group().alone() ? parameters_.whole(kValues) : values_at(step);
  // Of an adapter's files, only one differs from step to step.
  if (tensors_.adapter() != nullptr) return write_weights(folder_.path(), DType::F32, values);
  const TypeChoice choice = keeping_type(details_.base, tensors_.as_model(values));
  StagedFolder staged(folder_.path());
  write_weights(staged.path(), choice.wider.value_or(details_.base.float_type()), values);
  staged.commit();
  if (choice.wider && choice.wider != announced_type_) {
    reporter.notice("Full tuning is " + choice.verdict("the model"));
  }
  announced_type_ = choice.wider;
}

void Checkpointer::write_weights(const Path& folder, DType type, const TensorSource& values) const {
  const ModelWeights& base = details_.base;
  details_.usage.write(folder);
  if (tensors_.adapter() != nullptr) {
    write_adapter(adapter_in_model_order(tensors_.as_adapter(values), base), base,
                  details_.base_name, folder);
  } else {
    write_model(base, tensors_.as_model(values), type, details_.usage.record.stop_tokens, folder);
  }
  // What is not trained may have been copied from there.
  base.check_unchanged();
}

}  // namespace graft
