#pragma once

#include <string_view>

#include "families/architecture.h"

namespace graft {

class Gguf;

/// A vision model that, given only text, runs its text model unchanged.
struct Wrapper {
  std::string_view type;
  std::string_view body;
  /// transformers' defaults.
  std::string_view family;
  bool tied_head = false;
  /// In transformers its head leaves out the soft cap that the text model's own has.
  bool drops_logit_cap = false;
  std::string_view head = "lm_head";
};

/// By `model_type`. Null if there is none.
const Wrapper* find_wrapper(std::string_view type);

/// The vision model that `file`, which holds `model`, was most likely converted from. Null if it
/// was most likely a text model.
const Wrapper* likely_wrapper(const Gguf& file, const Architecture& model);

}  // namespace graft
