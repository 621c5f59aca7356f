#pragma once

// Finds the pointers that a kernel can reach by their types. A search of the bytes would also find
// numbers that spell an address by chance.

#include <boost/pfr/core.hpp>
#include <ranges>
#include <span>
#include <type_traits>

#include "backend/cuda/kernels/catalog.h"
#include "emulation/device.h"
#include "tensor/scales.h"

namespace graft::emulation {

/// The device's memory must be open, as it is while a stream runs.
template <class Value>
void check_pointers(const Value& value);

template <class Value>
void check_table(const Value* first, std::size_t count) {
  if (first == nullptr || count == 0) return;
  require_device_address(first);
  require_on_device(first, count * sizeof(Value));
  if constexpr (std::is_class_v<Value>) {
    for (const Value& value : std::span(first, count)) check_pointers(value);
  }
}

inline void check_pointers(const Scales* scales) { check_table(scales, 1); }

// These two have a matrix for each expert, behind a bare pointer.
inline void check_pointers(const cuda::GroupedGemm& job) {
  const auto& [starts, out, terms, term_count, alpha, bias] = job;
  for (const auto& [a, b] : terms) {
    check_pointers(a);
    check_table(b, starts.size() - 1);
  }
  check_pointers(starts);
  check_pointers(out);
  check_pointers(bias);
}

inline void check_pointers(const cuda::GroupedGradient& job) {
  const auto& [starts, left, right, out] = job;
  check_pointers(starts);
  check_pointers(left);
  check_pointers(right);
  check_table(out, starts.size() - 1);
}

template <class Value>
void check_pointers(const Value& value) {
  if constexpr (std::is_pointer_v<Value>) {
    static_assert(!std::is_class_v<std::remove_pointer_t<Value>>, "a table needs its length");
    require_device_address(value);
  } else if constexpr (std::ranges::view<Value>) {
    check_table(value.data(), value.size());
  } else if constexpr (std::ranges::range<Value>) {
    for (const auto& element : value) check_pointers(element);
  } else if constexpr (std::is_aggregate_v<Value>) {
    boost::pfr::for_each_field(value, [](const auto& member) { check_pointers(member); });
  } else {
    static_assert(std::is_arithmetic_v<Value> || std::is_enum_v<Value>, "it may hide a pointer");
  }
}

}  // namespace graft::emulation
