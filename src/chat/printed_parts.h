#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "chat/conversation/conversation.h"

// The one check that a rendering holds what its conversation held, whatever the template.
namespace graft {

enum class PartKind : std::uint8_t { System, Tools, Text, Reasoning, Calls, Results };
inline constexpr std::size_t kPartKinds = 6;

/// As --allow-dropped has it.
std::string_view flag_name(PartKind kind);
/// A constant sentence for the rows that lose such parts.
std::string_view loss_caveat(PartKind kind);

/// Something in a conversation that a template should print. It points into the conversation.
struct ChatPart {
  PartKind kind = PartKind::Text;
  /// The message's index, and the part's within it.
  std::size_t message = 0;
  std::size_t slot = 0;
  /// What a rendering usually holds verbatim. If empty, only a stand-in can tell.
  std::string_view text;
  /// If set, the strings and whole numbers in it must be printed, and `text` need not be verbatim.
  const Json* values = nullptr;
};

void list_parts(const ChatMessage& message, std::size_t index, std::vector<ChatPart>& parts);
std::vector<ChatPart> list_tools(const Json& tools);

/// The same structure with a unique number in place of each part.
ChatMessage with_stand_ins(ChatMessage message, std::size_t index);
Json with_stand_ins(Json tools);

bool prints_stand_in(std::string_view text, const ChatPart& part);

/// Those of `parts` that `text` lacks, wholly or in part. Usually all stand in order from `from`
/// on. Only if not is `stand_ins` asked for the same rendering with stand-ins, which tells a
/// template that escapes or moves a part from one that has no place for it.
std::vector<ChatPart> find_unprinted(std::span<const ChatPart> parts, std::string_view text,
                                     std::size_t from, FunctionRef<std::string()> stand_ins);

/// "does not print tool calls here, so call 2 of message 3 (`...`) would be lost".
std::string describe_loss(const ChatPart& part, const Conversation& conversation);

}  // namespace graft
