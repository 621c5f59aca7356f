#include <algorithm>

#include "families/saved_layout.h"
#include "platform/error.h"
#include "tokenizer/gguf/vocabulary.h"
#include "weights/gguf_view.h"

namespace graft {
namespace {

// The name that a hub snapshot stands for, or the folder's own.
std::string name_of(const Path& folder) {
  Path path = absolute(folder).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  if (path.parent_path().filename() != "snapshots") return path.filename();
  const std::string repository = path.parent_path().parent_path().filename();
  const std::size_t dashes = repository.rfind("--");
  return dashes == std::string::npos ? repository : repository.substr(dashes + 2);
}

void add_suppressed_tokens(const Path& folder, GgufMetadata& metadata) {
  const Path file = folder / "generation_config.json";
  std::error_code ignored;
  if (!exists(file, ignored)) return;
  const std::vector<Index> ids = Config::read(file).integers("suppress_tokens");
  if (!ids.empty())
    metadata["tokenizer.ggml.suppress_tokens"] = GgufValue::array(GgufType::I32, ids);
}

void tell_of_lost_drafts(const ModelWeights& model, Reporter& reporter) {
  const auto drafts = [&](const std::string& name) {
    return predicts_further_tokens(name, model.architecture());
  };
  if (std::ranges::any_of(model.unread(), drafts)) {
    reporter.notice(
        "leaving out the layers for multi-token prediction, as llama.cpp's converter does with "
        "--no-mtp");
  }
}

}  // namespace

std::int64_t gguf_file_type(DType type) {
  if (type == DType::F32) return 0;
  if (type == DType::F16) return 1;
  ensure(type == DType::BF16 || type == DType::Q8_0, "one of the converter's types");
  return type == DType::BF16 ? 32 : 7;
}

GgufMetadata view_metadata(const ModelWeights& model, const ViewSettings& settings,
                           Reporter& reporter) {
  GgufMetadata metadata;
  if (const Gguf* file = model.gguf()) {
    metadata = file->metadata();
    std::erase_if(metadata, [](const auto& entry) {
      return entry.first.starts_with("split.") || entry.first == "general.alignment";
    });
    if (!settings.type) return metadata;
  } else {
    metadata = write_gguf_config(model.architecture(), reporter).metadata;
    tell_of_lost_drafts(model, reporter);
    metadata["general.type"] = GgufValue::text("model");
    metadata["general.name"] = GgufValue::text(name_of(model.path()));
    metadata["general.quantization_version"] = GgufValue::u32(2);
    if (has_tokenizer(model.path())) {
      add_gguf_vocabulary(model.path(), find_gguf_family(model.architecture()).vocabulary,
                          model.spec().vocabulary, metadata, reporter);
      add_suppressed_tokens(model.path(), metadata);
    } else {
      reporter.warning(fmt::format("{} has no tokenizer, so llama.cpp can only be given token ids",
                                   model.path().string()));
      metadata["tokenizer.ggml.model"] = GgufValue::text("none");
      metadata[gguf_architecture(model) + ".vocab_size"] = GgufValue::u32(model.spec().vocabulary);
    }
  }
  // Experts that stay in MXFP4 give a file of floats a type of its own.
  const DType type = settings.type.value_or(model.float_type());
  const bool is_mxfp4 = !is_quantized(type) && model.type_counts().contains(DType::FP4);
  metadata["general.file_type"] = GgufValue::u32(is_mxfp4 ? 38 : gguf_file_type(type));
  return metadata;
}

}  // namespace graft
