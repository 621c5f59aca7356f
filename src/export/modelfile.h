#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "export/exported_text.h"
#include "tensor/matrix.h"

namespace graft {

struct ModelfileSettings {
  /// The GGUF file, beside which the Modelfile lies.
  Path model;
  Index max_positions = 0;
  /// The file's begin token and, if the file says so, whether it goes before every prompt.
  std::optional<std::int64_t> begin;
  std::optional<std::int64_t> adds_begin;
  /// From `saved_sampling`.
  Json sampling;
};

/// The text of an Ollama Modelfile. Warns where Ollama's prompts will differ from the template's.
std::string make_modelfile(const ExportedText& text, const ModelfileSettings& settings,
                           Reporter& reporter);

/// "Modelfile" beside `model`, unless that is another model's; then "NAME.Modelfile".
Path modelfile_path(const Path& model);

}  // namespace graft
