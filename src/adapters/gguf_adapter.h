#pragma once

#include <map>
#include <string>
#include <vector>

#include "adapters/adapter.h"
#include "formats/gguf.h"
#include "formats/tensor_writer.h"

namespace graft {

/// Whether `path` is a GGUF file that says it holds an adapter. Throws InputError if it is damaged.
bool is_gguf_adapter(const Path& path);

/// A LoRA adapter in llama.cpp's format, apart from any model.
struct GgufAdapter {
  /// As stored.
  struct Pair {
    StoredTensor a;
    StoredTensor b;

    Index rank() const { return b.shape.back(); }
  };

  /// Throws InputError for a file that is malformed, no adapter, or uses what is not implemented.
  static GgufAdapter open(const Path& path);

  /// Its scale is this over its rank.
  double alpha(const Pair& pair) const;

  Gguf file;
  /// By their tensor's name in GGUF, without its ending: "blk.0.attn_q".
  std::map<std::string, Pair> pairs;
  /// Tensors that are part of no pair.
  std::vector<std::string> unread;
};

/// In transformers' order, as `read_adapter` gives it.
AdapterData read_gguf_adapter(const Path& path, const ModelWeights& model);

struct GgufAdapterContents {
  GgufMetadata metadata;
  std::vector<OutputTensor> tensors;
  /// Keeps alive the factors that are not the adapter's own.
  std::shared_ptr<const void> storage;
};

/// The file that has this adapter's effect in llama.cpp, with tensors in `type` where their rows
/// allow. Throws InputError, naming the module, for a part that llama.cpp would not apply.
GgufAdapterContents gguf_adapter_contents(const AdapterData& adapter, const ModelWeights& model,
                                          DType type);

}  // namespace graft
