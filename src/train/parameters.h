#pragma once

#include <string>
#include <vector>

#include "graft/train_options.h"
#include "lora/adapter.h"
#include "model/weights.h"

namespace graft {

/// The weights that train, with their gradients and the optimizer's state. Each is one flat f32
/// vector, so that a norm or an update is one operation.
class Parameters {
 public:
  /// What trains of `adapter` or, if that is null, all of `model`. Takes no memory yet, but marks
  /// them in `weights`, so that passes can be measured. The arguments must outlive it.
  Parameters(const Checkpoint& model, const AdapterData* adapter, Optimizer optimizer,
             Weights& weights, Backend& backend);

  Index count() const { return count_; }
  Index memory_bytes() const { return bytes_per_vector() * (has_moments_ ? 4 : 2); }
  Index save_bytes() const { return memory_bytes() - bytes_per_vector(); }

  /// Takes the memory, with the values that the model or the adapter holds.
  void allocate();

  double gradient_norm();
  bool values_are_finite();
  void clear_gradient();

  /// `rule` has the numbers of the step. Its weight decay skips biases, norms, and what
  /// never gets a gradient.
  void update(Update rule);

  /// The present values, which last until the next update.
  AdapterData as_adapter();
  std::vector<ModuleTensors> as_model();

  /// AdamW's moments. SGD has none, and no file.
  void write_moments(const Path& file);
  void read_moments(const Path& file);

 private:
  enum class Part : std::uint8_t { Weight, Bias, LoraA, LoraB };

  struct Entry {
    ModuleId module = 0;
    Part part = Part::Weight;
    StoredTensor initial;
    /// If not empty, they hold the rows of `initial`.
    std::span<const StoredTensor> parts;
    Index offset = 0;
    /// It is tied to an earlier entry, whose memory it shares.
    bool tied = false;

    std::span<const StoredTensor> pieces() const {
      return parts.empty() ? std::span(&initial, 1) : parts;
    }
  };

  void list_entries();
  void lay_out();
  void bind(std::byte* values, std::byte* gradients);
  bool decays(const Entry& entry) const;
  std::string name_of(const Entry& entry) const;
  Index bytes_per_vector() const { return storage_bytes(DType::F32, length_); }
  double norm_of(const Matrix& vector);
  void load(std::span<const StoredTensor> pieces, const Entry& entry, const Matrix& vector);
  StoredTensor tensor_of(const Entry& entry, const Buffer& host) const;

  const Checkpoint& model_;
  const AdapterData* adapter_;
  bool has_moments_;
  Weights& weights_;
  Backend& backend_;
  std::vector<Entry> entries_;
  Index count_ = 0;
  /// With padding. Those that decay come first.
  Index length_ = 0;
  Index decayed_length_ = 0;
  std::vector<Buffer> buffers_;
  Matrix values_;
  Matrix gradient_;
  Matrix first_moment_;
  Matrix second_moment_;
  Matrix sum_;
  Buffer host_values_;
};

}  // namespace graft
