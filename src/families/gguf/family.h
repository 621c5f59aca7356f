#pragma once

// How GGUF holds each family. One table serves both to read a file and to write one.

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "families/architecture.h"
#include "families/gguf/place.h"
#include "families/gguf/rule.h"
#include "tokenizer/gguf/vocabulary.h"

namespace graft {

using VocabularySource = VocabularyRecipe::Source;

/// What a module is called within its block, or within the file.
struct GgufName {
  Role role;
  std::string_view name;
};

/// Two linear layers of a block that read the same input, and that the converter stacks into one
/// tensor. `head` comes first, in that tensor and among the modules.
struct GgufJoin {
  std::string_view name;
  Role head;
  Role tail;
  /// If not, only a file that has them joined is read, and written again, that way.
  bool is_written = true;
};

struct GgufFamily {
  /// "general.architecture".
  std::string_view architecture;
  /// What a file of that architecture is to transformers.
  std::string_view model_type;
  std::string_view model_class;
  /// In order: a later rule may overwrite what an earlier one set.
  std::vector<GgufRule> rules;
  VocabularyRecipe vocabulary;
  /// The rows of queries and keys are permuted, so that RoPE is interleaved.
  bool interleaved_rope = false;
  /// llama.cpp always ties this architecture's head to its embedding.
  bool always_tied = false;
  /// Most of its releases are inside a vision wrapper, of which the file says nothing.
  bool often_wrapped = false;
  /// A vision wrapper whose `model_type` takes the place of `architecture`.
  std::string_view named_wrapper;
  /// Where they differ from the usual ones.
  std::vector<GgufName> names;
  std::vector<GgufJoin> joins;
  /// Gated DeltaNet's value heads are reordered, so that they take turns among the key heads.
  bool tiles_heads = false;
  /// The converter leaves the experts' gate and up in one tensor.
  bool fuses_experts = false;
  /// Has the last word on each module's place.
  void (*adjust)(const ModelSpec& spec, const ModuleSpec& module, GgufPlace& place) = nullptr;
  /// Where families share an architecture, whether a file is this one's. The one without it takes
  /// the rest.
  bool (*claims)(const Gguf& file) = nullptr;
};

/// Throws InputError if llama.cpp has no architecture for the model.
const GgufFamily& find_gguf_family(const Architecture& model);

/// "general.architecture".
std::string gguf_architecture(const Architecture& model);

/// Whether PEFT may well know the modules of the file's original by other names.
bool may_come_from_wrapper(const Gguf& file);

struct GgufConfig {
  /// A config.json for the same model.
  Config config;
  /// The tensors that went into it.
  std::set<std::string> tables;
  /// The tensors of the blocks that draft further tokens, which are no part of the model.
  std::set<std::string> drafts;
};

/// Throws InputError for an unknown architecture, or a key that Graft cannot honour.
GgufConfig read_gguf_config(const Gguf& file);

/// The model's keys and computed tensors, as llama.cpp's converter writes them. They are read back,
/// and a setting that was lost on the way is an InputError. If only a window was, the context ends
/// there.
GgufWriting write_gguf_config(const Architecture& model, Reporter& reporter);

}  // namespace graft
