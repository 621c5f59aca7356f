#include "fabric/message.h"

#include "base/hash.h"
#include "platform/error.h"

namespace graft::fabric {

Message::Message(const Json& object, std::string_view what) : object_(object), what_(what) {
  if (!object.is_object()) throw TransferError(fmt::format("{} is not a JSON object", what));
}

void Message::refuse(std::string_view name, std::string_view problem) const {
  throw TransferError(fmt::format("'{}' in {} {}", name, what_, problem));
}

bool Message::has(std::string_view name) const {
  const auto found = object_.find(name);
  return found != object_.end() && !found->is_null();
}

const Json& Message::any(std::string_view name) const {
  const auto found = object_.find(name);
  if (found == object_.end()) refuse(name, "is missing");
  return *found;
}

const std::string& Message::text(std::string_view name) const {
  const Json& value = any(name);
  if (!value.is_string()) refuse(name, "is not text");
  return value.get_ref<const std::string&>();
}

std::vector<std::string> Message::texts(std::string_view name) const {
  const Json& value = any(name);
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string)) {
    refuse(name, "is not a list of texts");
  }
  return value.get<std::vector<std::string>>();
}

std::map<std::string, std::string> Message::texts_by_name(std::string_view name) const {
  const Json& value = any(name);
  if (!value.is_object() || !std::ranges::all_of(value, &Json::is_string)) {
    refuse(name, "is not an object of texts");
  }
  return value.get<std::map<std::string, std::string>>();
}

const Json& Message::list(std::string_view name, std::size_t max) const {
  const Json& value = any(name);
  if (!value.is_array() || value.size() > max) {
    refuse(name, fmt::format("is not a list of at most {}", max));
  }
  return value;
}

Index Message::count(std::string_view name, Index max) const {
  const Json& value = any(name);
  if (!value.is_number_integer() || value.get<Index>() < 0 || value.get<Index>() > max) {
    refuse(name, fmt::format("is not a whole number from 0 to {}", max));
  }
  return value.get<Index>();
}

Address Message::hex(std::string_view name, std::size_t min_bytes, std::size_t max_bytes) const {
  std::optional<Address> bytes = from_hex(text(name));
  if (!bytes || bytes->size() < min_bytes || bytes->size() > max_bytes) {
    refuse(name, "is not hexadecimal digits of the right number");
  }
  return std::move(*bytes);
}

std::uint64_t Message::word(std::string_view name) const {
  std::uint64_t value = 0;
  for (const std::uint8_t byte : hex(name, sizeof value, sizeof value)) value = value << 8 | byte;
  return value;
}

}  // namespace graft::fabric
