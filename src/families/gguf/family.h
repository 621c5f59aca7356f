#pragma once

// How GGUF holds each family. One table serves both to read a file and to write one.

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "families/architecture.h"
#include "families/gguf/rule.h"
#include "families/stored_form.h"
#include "text/gguf_vocabulary.h"

namespace graft {

using VocabularySource = VocabularyRecipe::Source;

struct GgufFamily {
  /// "general.architecture".
  std::string_view architecture;
  /// What a file of that architecture is to transformers.
  std::string_view model_type;
  std::string_view model_class;
  /// In order: a later rule may overwrite what an earlier one set.
  std::vector<GgufRule> rules;
  VocabularyRecipe vocabulary;
  /// The rows of queries and keys are permuted, so that RoPE turns neighbours.
  bool pairs_neighbours = false;
  /// llama.cpp always ties this architecture's head to its embedding.
  bool always_tied = false;
  /// Most of its releases are inside a vision wrapper, of which the file says nothing.
  bool often_wrapped = false;
  /// A vision wrapper whose `model_type` takes the place of `architecture`.
  std::string_view named_wrapper;
};

/// Throws InputError if llama.cpp has no architecture for the model.
const GgufFamily& find_gguf_family(const Architecture& model);

/// "general.architecture".
std::string gguf_architecture(const Architecture& model);

/// Whether PEFT may well know the modules of the file's original by other names.
bool may_come_from_wrapper(const Gguf& file);

/// Where and how GGUF keeps a module.
struct GgufPlace {
  /// "blk.0.attn_q", without ".weight".
  std::string name;
  StoredForm form;
  /// The converter keeps the weight in F32, whatever type is asked for.
  bool stays_f32 = false;
};

/// One for each module.
std::vector<GgufPlace> gguf_places(const Architecture& model);

struct GgufConfig {
  /// A config.json for the same model.
  Config config;
  /// The tensors that went into it.
  std::set<std::string> tables;
};

/// Throws InputError for an unknown architecture, or a key that Graft cannot honour.
GgufConfig read_gguf_config(const Gguf& file);

/// The model's keys and computed tensors, as llama.cpp's converter writes them. They are read back,
/// and a setting that was lost on the way is an InputError, or a warning if it only matters on long
/// sequences.
GgufWriting write_gguf_config(const Architecture& model, Reporter& reporter);

}  // namespace graft
