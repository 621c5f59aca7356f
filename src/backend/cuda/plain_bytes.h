#pragma once

#include <array>
#include <boost/pfr/core.hpp>
#include <cstring>
#include <span>
#include <type_traits>

namespace graft::cuda {
namespace plain {

template <class Value>
concept List = requires(Value list) { list.fill(list[0]); };

template <class Whole, class Field>
void copy_fields(const Whole& whole, const Field& field, std::byte* to) {
  if constexpr (List<Field>) {
    for (const auto& element : field) copy_fields(whole, element, to);
  } else if constexpr (std::is_aggregate_v<Field>) {
    boost::pfr::for_each_field(field, [&](const auto& member) { copy_fields(whole, member, to); });
  } else {
    const auto offset =
        reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&whole);
    std::memcpy(to + offset, &field, sizeof field);  // NOLINT(bugprone-sizeof-expression)
  }
}

}  // namespace plain

/// A struct's bytes with zeros for its padding, so that equal values have equal bytes. GCC 12's
/// builtin for this clears the wrong bytes in an array.
template <class Value>
  requires std::is_trivially_copyable_v<Value>
std::array<std::byte, sizeof(Value)> plain_bytes(const Value& value) {
  std::array<std::byte, sizeof(Value)> bytes{};
  plain::copy_fields(value, value, bytes.data());
  return bytes;
}

}  // namespace graft::cuda
