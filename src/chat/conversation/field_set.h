#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "base/json_fwd.h"
#include "chat/conversation/field_names.h"

namespace graft {

/// A row that is only asked needs no answer, and its masks and labels change nothing. A
/// request is asked too, and its client may keep anything but media in a message's other fields.
enum class RowUse : std::uint8_t { Training, Generation, Request };

/// The rules for one row's fields, and what became of them.
struct FieldAudit {
  RowUse use = RowUse::Request;
  /// --ignore-fields, as `fold_name` gives them.
  std::span<const std::string> ignored;
  /// Harmless fields that were left over.
  std::vector<std::string> unused;

  bool ignores(std::string_view name) const;
  bool has_room() const;
  void note_unused(std::string_view name);
};

struct NamedValue {
  /// As it was written.
  std::string_view name;
  NameTable::Entry entry;
  Json* value = nullptr;

  explicit operator bool() const { return value != nullptr; }
};

/// An object's fields, found by their meaning. Each is taken by whoever honours it, and `finish`
/// refuses the rest if they matter. Null counts as absent, since sets exported from tables give
/// every row every field.
class FieldSet {
 public:
  FieldSet(Json& object, const NameTable& names, FieldAudit& audit);

  /// The first of that meaning in the table's order, and one that is not blank if there is any.
  NamedValue find(Meaning meaning) const;
  /// The field whose name folds like this one.
  NamedValue find(std::string_view name) const;
  /// Those that are left.
  const std::vector<NamedValue>& left() const { return fields_; }

  NamedValue take(NamedValue field);
  NamedValue take(Meaning meaning);

  /// Leaves the fields that pass `test` unused, whatever their meaning.
  void dismiss_if(FunctionRef<bool(const NamedValue&)> test);
  void dismiss(std::initializer_list<Meaning> meanings);

  /// Throws InputError if a field that is left has this meaning.
  void refuse(Meaning meaning) const;
  /// Throws InputError for `fields`, as if they were left and had this meaning.
  void refuse_as(Meaning meaning, const std::vector<NamedValue>& fields) const;

  /// Throws InputError if a field that is left, or one inside it, could change the meaning of the
  /// row. The others go into `extras` if that is given, and are unused otherwise.
  void finish(Json* extras = nullptr);

 private:
  bool ignores(std::string_view name) const;
  std::string name_to_ignore(std::string_view name) const;

  std::vector<NamedValue> fields_;
  bool is_row_;
  FieldAudit& audit_;
};

/// Null, white space, or an empty list or object.
bool is_blank(const Json& value);

/// "`a`, `b` and 3 more".
std::string list_names(const std::vector<std::string>& names);

/// Text as a shell takes it for one word.
std::string shell_word(std::string_view text);

}  // namespace graft
