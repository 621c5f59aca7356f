#include "train/parameters.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/arithmetic.h"
#include "base/error.h"
#include "formats/safetensors.h"

namespace graft {
namespace {

// Each tensor starts on a cache line.
constexpr Index kAlignedValues = 16;

}  // namespace

Parameters::Parameters(const Checkpoint& model, const AdapterData* adapter, Optimizer optimizer,
                       Weights& weights, Backend& backend)
    : model_(model),
      adapter_(adapter),
      has_moments_(optimizer == Optimizer::AdamW),
      weights_(weights),
      backend_(backend) {
  list_entries();
  lay_out();
  // Like a counting arena's, this address is never followed.
  auto* nowhere = reinterpret_cast<std::byte*>(alignof(std::max_align_t));
  bind(nowhere, nowhere);
}

void Parameters::list_entries() {
  if (adapter_ == nullptr) {
    for (ModuleId id = 0; id < model_.modules().size(); ++id) {
      if (model_.modules()[id].is_buffer) continue;
      const ModuleTensors& tensors = model_.tensors(id);
      entries_.push_back({id, Part::Weight, tensors.weight, tensors.parts});
      if (tensors.bias) entries_.push_back({id, Part::Bias, *tensors.bias});
    }
    return;
  }
  for (const LoraPair& pair : adapter_->pairs) {
    entries_.push_back({pair.module, Part::LoraA, pair.a});
    entries_.push_back({pair.module, Part::LoraB, pair.b});
  }
  for (const SavedModule& saved : adapter_->saved) {
    if (!saved.trained) continue;
    if (saved.weight) entries_.push_back({saved.module, Part::Weight, *saved.weight});
    if (saved.bias) entries_.push_back({saved.module, Part::Bias, *saved.bias});
  }
}

void Parameters::lay_out() {
  std::map<const std::byte*, Index> weight_offsets;
  for (const bool decayed : {true, false}) {
    decayed_length_ = length_;
    for (Entry& entry : entries_) {
      if (decays(entry) != decayed) continue;
      entry.offset = length_;
      if (entry.part == Part::Weight) {
        entry.offset =
            weight_offsets.try_emplace(entry.pieces().front().bytes.data(), length_).first->second;
      }
      entry.tied = entry.offset != length_;
      if (entry.tied) continue;
      count_ += element_count(entry.initial.shape);
      length_ += round_up(element_count(entry.initial.shape), kAlignedValues);
    }
  }
}

bool Parameters::decays(const Entry& entry) const {
  const ModuleSpec& module = model_.modules()[entry.module];
  const bool is_bias = entry.part == Part::Bias || module.role == Role::DeltaDecayBias;
  // An indexer only picks keys. PyTorch's optimizers pass over a parameter that has no gradient.
  return !is_bias && module.kind != ModuleKind::Norm && module.role != Role::IndexProjection;
}

std::string Parameters::name_of(const Entry& entry) const {
  constexpr std::array<const char*, 4> kParts = {"weight", "bias", "lora_A", "lora_B"};
  return fmt::format("{}.{}", model_.modules()[entry.module].name,
                     kParts.at(static_cast<std::size_t>(entry.part)));
}

void Parameters::bind(std::byte* values, std::byte* gradients) {
  for (const Entry& entry : entries_) {
    const Index start = storage_bytes(DType::F32, entry.offset);
    const Parameter stored = {as_matrix(values + start, DType::F32, entry.initial.shape),
                              as_matrix(gradients + start, DType::F32, entry.initial.shape)};
    Module& module = weights_[entry.module];
    switch (entry.part) {
      case Part::Weight:
        weights_.set_weight(entry.module, model_.modules()[entry.module], stored);
        break;
      case Part::Bias:
        module.bias = stored;
        break;
      case Part::LoraA:
        module.lora.a = stored;
        break;
      case Part::LoraB:
        module.lora.b = stored;
        break;
    }
  }
}

void Parameters::allocate() {
  const auto vector = [this](Index length) {
    buffers_.push_back(backend_.allocate(storage_bytes(DType::F32, length)));
    return Matrix::dense(buffers_.back().get(), DType::F32, 1, length);
  };
  values_ = vector(length_);
  gradient_ = vector(length_);
  if (has_moments_) {
    first_moment_ = vector(length_);
    second_moment_ = vector(length_);
  }
  sum_ = vector(1);
  for (const Entry& entry : entries_) {
    if (!entry.tied) load(entry.pieces(), entry, values_);
  }
  bind(values_.data, gradient_.data);
}

void Parameters::load(std::span<const StoredTensor> pieces, const Entry& entry,
                      const Matrix& vector) {
  Index offset = entry.offset;
  for (const StoredTensor& piece : pieces) {
    const Buffer shared = backend_.share(piece.bytes);
    Matrix from = piece.matrix();
    from.data = shared.get();
    backend_.run(
        Copy{.from = from, .to = as_matrix(vector.at(0, offset), DType::F32, piece.shape)});
    if (adapter_ == nullptr) release_pages(piece.bytes);
    offset += from.size();
  }
}

double Parameters::norm_of(const Matrix& vector) {
  float sum = 0;
  backend_.run(SumSquares{vector, sum_});
  backend_.download(sum_, {&sum, 1});
  return std::sqrt(double{sum});
}

double Parameters::gradient_norm() { return norm_of(gradient_); }

bool Parameters::values_are_finite() { return std::isfinite(norm_of(values_)); }

void Parameters::clear_gradient() { backend_.run(Fill{gradient_, 0}); }

void Parameters::update(Update rule) {
  const auto update_range = [&](Index first, Index count) {
    if (count == 0) return;
    rule.weights = values_.col_range(first, count);
    rule.gradient = gradient_.col_range(first, count);
    rule.first_moment = first_moment_.col_range(first, count);
    rule.second_moment = second_moment_.col_range(first, count);
    backend_.run(rule);
  };
  update_range(0, decayed_length_);
  rule.weight_decay = 0;
  update_range(decayed_length_, length_ - decayed_length_);
}

StoredTensor Parameters::tensor_of(const Entry& entry, const Buffer& host) const {
  const std::size_t bytes = storage_bytes(DType::F32, element_count(entry.initial.shape));
  return {DType::F32,
          entry.initial.shape,
          {host.get() + storage_bytes(DType::F32, entry.offset), bytes}};
}

AdapterData Parameters::as_adapter() {
  host_values_ = backend_.view(values_);
  std::map<std::pair<ModuleId, Part>, const Entry*> entries;
  for (const Entry& entry : entries_) entries[{entry.module, entry.part}] = &entry;
  const auto present = [&](ModuleId module, Part part) {
    return tensor_of(*entries.at({module, part}), host_values_);
  };
  AdapterData adapter = *adapter_;
  for (LoraPair& pair : adapter.pairs) {
    pair.a = present(pair.module, Part::LoraA);
    pair.b = present(pair.module, Part::LoraB);
  }
  for (SavedModule& saved : adapter.saved) {
    if (saved.trained && saved.weight) saved.weight = present(saved.module, Part::Weight);
    if (saved.trained && saved.bias) saved.bias = present(saved.module, Part::Bias);
  }
  return adapter;
}

std::vector<ModuleTensors> Parameters::as_model() {
  host_values_ = backend_.view(values_);
  std::vector<ModuleTensors> modules;
  for (ModuleId id = 0; id < model_.modules().size(); ++id) modules.push_back(model_.tensors(id));
  for (const Entry& entry : entries_) {
    ModuleTensors& module = modules[entry.module];
    if (entry.part == Part::Bias) {
      module.bias = tensor_of(entry, host_values_);
    } else {
      module.weight = tensor_of(entry, host_values_);
      module.parts.clear();
    }
  }
  return modules;
}

void Parameters::write_moments(const Path& file) {
  if (!has_moments_) return;
  const Buffer first = backend_.view(first_moment_);
  const Buffer second = backend_.view(second_moment_);
  std::vector<TensorToWrite> tensors;
  for (const Entry& entry : entries_) {
    if (entry.tied) continue;
    tensors.push_back({name_of(entry) + ".exp_avg", tensor_of(entry, first)});
    tensors.push_back({name_of(entry) + ".exp_avg_sq", tensor_of(entry, second)});
  }
  write_safetensors(file, tensors);
}

void Parameters::read_moments(const Path& file) {
  if (!has_moments_) return;
  const Safetensors saved = Safetensors::open_file(file);
  const auto read = [&](const Entry& entry, const char* suffix, const Matrix& vector) {
    const StoredTensor tensor = saved.get(name_of(entry) + suffix);
    if (tensor.shape != entry.initial.shape) {
      fail_input("{}: {}{} has the shape {}, not {}", file.string(), name_of(entry), suffix,
                 format_shape(tensor.shape), format_shape(entry.initial.shape));
    }
    load({&tensor, 1}, entry, vector);
  };
  for (const Entry& entry : entries_) {
    if (entry.tied) continue;
    read(entry, ".exp_avg", first_moment_);
    read(entry, ".exp_avg_sq", second_moment_);
  }
}

}  // namespace graft
