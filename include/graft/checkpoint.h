#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graft/gguf.h"
#include "graft/model.h"
#include "graft/options.h"

namespace graft {

/// A model as the GGUF file that llama.cpp's converter would write for it. Nothing is written or
/// loaded: values are computed from the mapped files as they are read. Copies share it, and any
/// number of threads may read it.
class GgufView {
 public:
  struct Tensor {
    /// "blk.0.attn_q.weight".
    std::string name;
    /// As in GGUF, the length of a row comes first.
    std::vector<std::int64_t> dimensions;
    /// As the file would store it: "F32", "BF16", "Q4_K".
    std::string type;
  };

  /// Throws InputError for a model that GGUF cannot describe without changing its mathematics.
  GgufView(const Model& model, Reporter& reporter, Recompute recompute = Recompute::AsConverted);

  /// The model's keys and its tokenizer's.
  const GgufMetadata& metadata() const;
  const std::vector<Tensor>& tensors() const;
  /// The tensors of the model's files that the view leaves out, such as a vision tower's.
  const std::vector<std::string>& unread() const;

  /// Fills `values`, a whole number of rows, with a tensor's rows from `first_row` on.
  void read(std::string_view name, std::int64_t first_row, std::span<float> values) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace graft
