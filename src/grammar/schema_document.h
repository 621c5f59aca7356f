#pragma once

#include <string_view>

#include "base/json_fwd.h"
#include "grammar/budget.h"

namespace graft::grammar {

/// The JSON of a schema, known to be UTF-8 and within the limits on size and depth.
class SchemaDocument {
 public:
  /// `root` must outlive this. Throws InputError.
  explicit SchemaDocument(const Json& root);

  const Json& root() const { return root_; }
  /// What a `$ref` points to. Throws InputError.
  const Json& resolve(std::string_view reference, Budget& budget) const;

 private:
  void measure(const Json& value, std::size_t depth);
  void measure_text(std::string_view text);

  const Json& root_;
  std::size_t values_ = 0;
  std::size_t text_bytes_ = 0;
  /// An `$id` below the root, which would change what the references under it mean.
  bool has_inner_base_ = false;
};

}  // namespace graft::grammar
