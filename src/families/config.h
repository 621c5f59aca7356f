#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "platform/file.h"
#include "tensor/matrix.h"

namespace graft {

/// A JSON object of settings that a Python library wrote. A key that is absent or null gives the
/// fallback; a value of the wrong type gives an InputError that names the file and the key.
class Config {
 public:
  static constexpr std::size_t kMaxBytes = std::size_t{16} << 20;
  static constexpr Index kMaxSize = Index{1} << 30;

  static Config read(const Path& file);
  /// Messages call the text `source`.
  static Config parse(std::string_view text, std::string source);

  /// Present and not null.
  bool has(std::string_view key) const { return find(key) != nullptr; }
  /// Written as null, which for some keys differs from leaving them out.
  bool is_null(std::string_view key) const;
  /// True to Python: not null, false, zero or empty.
  bool is_set(std::string_view key) const;
  bool is_text(std::string_view key) const;

  std::vector<std::string> keys() const;
  /// The keys for which `is_set` holds.
  std::vector<std::string> set_keys() const;

  bool flag(std::string_view key, bool fallback) const;
  /// A whole number from 1 to `limit`.
  Index size(std::string_view key, Index fallback, Index limit = kMaxSize) const;
  Index integer(std::string_view key, Index fallback) const;
  /// Without a fallback the key is required. Both insist on a value that fits a float.
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  std::string text(std::string_view key, std::string_view fallback) const;

  /// Each takes a single value for a list of one.
  std::vector<std::string> texts(std::string_view key) const;
  std::vector<Index> integers(std::string_view key) const;
  /// Numbers above zero that fit a float.
  std::vector<double> positives(std::string_view key) const;

  /// A nested object, empty if absent.
  Config section(std::string_view key) const;

  /// Throws "FILE: 'KEY' is VALUE, REASON".
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

  const Json& json() const { return *object_; }
  const std::string& source() const { return source_; }

 private:
  const Json* find(std::string_view key) const;

  std::shared_ptr<const Json> object_;
  std::string source_;
  /// The keys that lead here, each with its dot.
  std::string path_;
};

}  // namespace graft
