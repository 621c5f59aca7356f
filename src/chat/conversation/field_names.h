#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

// The names by which trainers, APIs and public data sets call the same things.
namespace graft {

enum class Meaning : std::uint8_t {
  Unknown,
  /// An id, a source or the like, which no training depends on.
  Metadata,
  /// As harmless, except that it is the answer to a lone text.
  Topic,

  // What a model is asked.
  Messages,
  History,
  System,
  Developer,
  Context,
  Prompt,
  Input,
  Choices,
  Text,
  Media,
  Tools,
  Variables,
  Result,

  // What it should say, and how much that counts.
  Answer,
  Reasoning,
  Calls,
  Remark,
  Label,
  Preference,
  Weight,
  Masked,
  Offsets,
  OtherMask,

  // Rows without a template.
  Tokens,
  Segments,
  Padding,
  Positions,
  Lengths,

  // The frame of a message or of one of its parts.
  Role,
  Type,
  Name,
  Id,
  Arguments,
  IsCall,
  IsThought,
  EndsTurn,
  Channel,
  /// Calls or tools in a form that only the model's own template knows.
  Native,
};

/// Finds names whatever their case, spaces, dashes and underscores.
class NameTable {
 public:
  struct Entry {
    Meaning meaning = Meaning::Unknown;
    /// As the table has it. Empty for a name that is known by its words alone.
    std::string_view spelling;
    /// Of two fields with one meaning, the lower rank is used.
    int rank = 0;
  };

  /// Each meaning's names, with spaces between them.
  NameTable(std::initializer_list<std::pair<Meaning, std::string_view>> names);

  /// A name that is not listed is judged by its words, as `step_loss_mask` is.
  Entry find(std::string_view name) const;

 private:
  std::unordered_map<std::string, Entry> entries_;
};

std::string fold_name(std::string_view name);

/// The fields of a row.
const NameTable& row_names();
/// Of a message.
const NameTable& message_names();
/// Of a question and its answer in one object.
const NameTable& exchange_names();
/// Of a content part, a tool call or a result.
const NameTable& part_names();
/// Of a tool's schema.
const NameTable& tool_names();
/// The values of a message's `role`, and of a part's `type`.
const NameTable& role_values();
const NameTable& type_values();

}  // namespace graft
