#pragma once

#include <ctime>
#include <memory>
#include <optional>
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

  /// Whether the template mentions `strftime_now`. That function prints the time at which the
  /// template was parsed, unless the variable kTimeVariable gives another.
  bool reads_date() const;
  static constexpr const char* kTimeVariable = "template_time";

  /// A value for kTimeVariable, such as "2025-01-31T09:30:00": the local time, now or at `pinned`,
  /// or SOURCE_DATE_EPOCH in UTC if that is set. Whoever needs the same text later saves it.
  static std::string current_time(std::optional<std::time_t> pinned = {});

 private:
  struct Program;
  std::shared_ptr<const Program> program_;
};

}  // namespace graft
