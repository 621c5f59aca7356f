#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "chat/answer/answer_request.h"
#include "grammar/grammar.h"

// In CallSyntax::TaggedParameters a string has no quotes, so only the schema tells 1 from "1".

namespace graft {

inline constexpr std::string_view kBeginFunction = "<function=";
inline constexpr std::string_view kEndFunction = "</function>";
inline constexpr std::string_view kBeginParameter = "<parameter=";
/// With its line end, which no JSON string can hold.
inline constexpr std::string_view kEndParameter = "\n</parameter>";

/// The JSON text of what `text` means as the parameter `key`: a string, unless it spells a value of
/// another type that the schema allows.
std::string parameter_as_json(const OfferedFunction& function, const std::string& key,
                              std::string_view text);

/// Makes the grammars of one request's parameters.
class ParameterGrammars {
 public:
  /// Each parameter's schema is compiled apart, with the definitions that it may refer to.
  static constexpr std::size_t kMaxParameters = 2048;
  static constexpr std::size_t kMaxSchemaBytes = std::size_t{4} << 20;

  /// What lies between a call's function tags. Throws InputError for what it would not enforce.
  Grammar of(const OfferedFunction& function);

 private:
  Grammar value(const Json& schema, const Json& root);

  Grammar text_ = Grammar::text_through(kEndParameter);
  std::size_t parameters_ = 0;
  std::size_t schema_bytes_ = 0;
};

}  // namespace graft
