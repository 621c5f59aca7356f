#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace graft {

/// The type of a GGUF metadata value, numbered as in the file.
enum class GgufType : std::uint8_t {
  U8,
  I8,
  U16,
  I16,
  U32,
  I32,
  F32,
  Bool,
  Text,
  U64 = 10,
  I64,
  F64
};

/// One value or an array of them. Its type says which one of the three lists is in use.
struct GgufValue {
  GgufType type = GgufType::U32;
  bool is_array = false;
  /// Booleans too. A U64 keeps its bits.
  std::vector<std::int64_t> integers;
  std::vector<double> reals;
  std::vector<std::string> texts;

  static GgufValue u32(std::int64_t value) { return {.integers = {value}}; }
  static GgufValue f32(double value) {
    return {.type = GgufType::F32, .reals = {static_cast<float>(value)}};
  }
  static GgufValue flag(bool value) {
    return {.type = GgufType::Bool, .integers = {value ? 1 : 0}};
  }
  static GgufValue text(std::string value) {
    return {.type = GgufType::Text, .texts = {std::move(value)}};
  }
  static GgufValue array(GgufType type, std::vector<std::int64_t> values) {
    return {.type = type, .is_array = true, .integers = std::move(values)};
  }
  static GgufValue array(const std::vector<float>& values) {
    return {.type = GgufType::F32, .is_array = true, .reals = {values.begin(), values.end()}};
  }
  static GgufValue array(std::vector<std::string> values) {
    return {.type = GgufType::Text, .is_array = true, .texts = std::move(values)};
  }

  bool operator==(const GgufValue&) const = default;
};

/// A GGUF file's keys and values.
using GgufMetadata = std::map<std::string, GgufValue, std::less<>>;

}  // namespace graft
