#pragma once

#include <span>
#include <string>
#include <string_view>

namespace graft {

/// Passes text on as it comes, up to the first place where a stop string ends.
class StopStrings {
 public:
  /// `stops` are not empty strings, and must outlive it.
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  /// Gives what can no longer be part of a stop string.
  std::string push(std::string_view text);
  bool stopped() const { return stopped_; }
  /// What was held back, for a text that ends without a stop string.
  std::string finish();

 private:
  std::span<const std::string> stops_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace graft
