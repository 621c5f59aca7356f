#pragma once

#include <optional>
#include <set>
#include <string>

#include "base/json.h"
#include "tensor/matrix.h"

namespace graft::server {

/// The fields of a request's JSON object, where null means absent. Each call throws HttpError 400,
/// naming the field, for a value of another type or out of range.
class Fields {
 public:
  /// `object` must outlive it. `prefix` goes before the names in errors.
  explicit Fields(const Json& object, std::string prefix = "");

  /// Null if it is absent.
  const Json* take(const std::string& name);
  const Json& required(const std::string& name);
  std::string text(const std::string& name);
  bool flag(const std::string& name);
  std::optional<Index> integer(const std::string& name, Index min, Index max);
  std::optional<double> number(const std::string& name, double min, double max);

  /// For what is not implemented: any other value than `neutral`, a JSON text, is refused.
  void allow_only(const std::string& name, std::string_view neutral);
  /// Any field that was not taken might change the answer.
  void refuse_others() const;

  [[noreturn]] void refuse(const std::string& name, std::string_view problem) const;

 private:
  const Json& object_;
  std::string prefix_;
  std::set<std::string> taken_;
};

/// A parsed value takes up to fifty times the bytes of its text.
inline constexpr Index kMaxBodyValues = 1'000'000;

/// Throws HttpError 400 unless it is one JSON object, within the limits.
Json parse_body(std::string_view body, Index max_values = kMaxBodyValues);

}  // namespace graft::server
