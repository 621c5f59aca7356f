#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/json.h"
#include "fabric/transport.h"
#include "tensor/matrix.h"

namespace graft::fabric {

/// A JSON object that another process sent. Each call throws TransferError, naming the field, for
/// one that is missing or of another type. Fields that nobody asks for are ignored.
class Message {
 public:
  /// `object` must outlive it. Errors call it `what`.
  Message(const Json& object, std::string_view what);

  bool has(std::string_view name) const;
  const Json& any(std::string_view name) const;
  const std::string& text(std::string_view name) const;
  std::vector<std::string> texts(std::string_view name) const;
  std::map<std::string, std::string> texts_by_name(std::string_view name) const;
  const Json& list(std::string_view name, std::size_t max) const;
  /// From 0 to `max`.
  Index count(std::string_view name, Index max) const;
  Address hex(std::string_view name, std::size_t min_bytes, std::size_t max_bytes) const;
  /// Of 16 hexadecimal digits, since many readers of JSON would round a number that large.
  std::uint64_t word(std::string_view name) const;

  template <class Bytes>
  Bytes fixed_hex(std::string_view name) const {
    Bytes bytes{};
    std::ranges::copy(hex(name, bytes.size(), bytes.size()), bytes.begin());
    return bytes;
  }

  [[noreturn]] void refuse(std::string_view name, std::string_view problem) const;

 private:
  const Json& object_;
  std::string_view what_;
};

}  // namespace graft::fabric
