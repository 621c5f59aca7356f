#include "families/gguf/family.h"

#include "families/family.h"
#include "platform/error.h"

namespace graft {

namespace {

const GgufFamily& family_of(const Gguf& file, const std::string& architecture) {
  if (file.text("general.type", "") == "adapter") {
    fail_input("{} is an adapter, not a model; name its base model and pass it with @adapter",
               file.source());
  }
  if (architecture == "clip") {
    fail_input("{} is the vision part of a model; name the language model's file", file.source());
  }
  std::string known;
  const GgufFamily* found = nullptr;
  for (const auto& [type, definition] : all_families()) {
    const GgufFamily* family = definition->gguf;
    if (family == nullptr || family->model_type != type) continue;
    const bool fits = architecture == family->architecture ||
                      (!architecture.empty() && architecture == family->named_wrapper);
    if (family->claims != nullptr) {
      if (fits && family->claims(file)) return *family;
      continue;
    }
    if (fits) found = family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family->architecture);
  }
  if (found != nullptr) return *found;
  file.refuse("general.architecture", "so the architecture is unknown; Graft runs " + known);
}

// What a file of any architecture may say, and what its tensors and its tokenizer say.
void read_common(GgufReading& in, const std::string& architecture) {
  const Gguf& file = in.file();
  // Some converters say of a dense model that it has 0 experts.
  for (const std::string key : {"expert_count", "expert_used_count"}) {
    if (file.integer(architecture + "." + key, 0) == 0) in.has(key);
  }
  if (in.size("attention.causal", 1) == 0) {
    in.refuse("attention.causal", "but Graft's attention is causal");
  }
  if (file.has("prism.hadamard.version")) {
    file.refuse("prism.hadamard.version", "but Graft does not run rotated weights");
  }
  for (const char* harmless : {"vocab_size", "pooling_type", "tensor_data_layout"})
    in.has(harmless);

  in.set("vocab_size", file.get("token_embd.weight").shape.front());
  in.set("tie_word_embeddings", !file.contains("output.weight"));
  for (const auto& [key, config_key] : {std::pair{"tokenizer.ggml.bos_token_id", "bos_token_id"},
                                        {"tokenizer.ggml.eos_token_id", "eos_token_id"},
                                        {"tokenizer.ggml.padding_token_id", "pad_token_id"}}) {
    // Left out, it would be the family's default.
    in.set(config_key, nullptr);
    if (file.has(key)) in.set(config_key, file.integer(key));
  }
}

std::set<std::string> draft_tensors(GgufReading& in) {
  std::set<std::string> blocks;
  for (Index block = in.blocks(); block < in.stored_blocks(); ++block) {
    blocks.insert(fmt::format("blk.{}.", block));
  }
  std::set<std::string> tensors;
  for (const std::string& name : in.file().names()) {
    if (blocks.contains(name.substr(0, name.find('.', 4) + 1))) tensors.insert(name);
  }
  return tensors;
}

}  // namespace

const GgufFamily& find_gguf_family(const Architecture& model) {
  if (model.definition->gguf != nullptr) return *model.definition->gguf;
  model.text_config.refuse(
      "model_type",
      spell_options(
          "for which Graft knows no GGUF architecture; it can be exported with @format=hf"));
}

std::string gguf_architecture(const Architecture& model) {
  const GgufFamily& family = find_gguf_family(model);
  const bool named = !model.wrapper.empty() && model.wrapper == family.named_wrapper;
  return std::string(named ? family.named_wrapper : family.architecture);
}

bool may_come_from_wrapper(const Gguf& file) {
  const std::string architecture = file.text("general.architecture");
  const GgufFamily& family = family_of(file, architecture);
  return family.often_wrapped || architecture == family.named_wrapper;
}

GgufConfig read_gguf_config(const Gguf& file) {
  const std::string architecture = file.text("general.architecture");
  const GgufFamily& family = family_of(file, architecture);
  GgufReading in(file, architecture);
  in.set("architectures", std::vector{std::string(family.model_class)});
  in.set("model_type", family.model_type);
  read_common(in, architecture);
  for (const GgufRule& rule : family.rules) {
    if (rule.read != nullptr) rule.read(in);
  }
  return {in.finish(), in.tables_read(), draft_tensors(in)};
}

}  // namespace graft
