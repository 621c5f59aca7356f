#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace graft {

/// A parsed Jinja chat template that renders as transformers does. Immutable, safe to use from many
/// threads, and cheap to copy.
class ChatTemplate {
 public:
  /// `name` says where the template came from, in errors. Throws InputError.
  ChatTemplate(std::string_view source, std::string name);

  /// `variables` is an object: `messages`, `tools`, `add_generation_prompt`, `bos_token`, ...
  /// Throws InputError when the template raises or passes a limit.
  std::string render(const Json& variables) const;

 private:
  struct Program;
  std::shared_ptr<const Program> program_;
};

}  // namespace graft
