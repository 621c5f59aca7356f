#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graft/gguf.h"
#include "platform/file.h"
#include "tensor/stored_tensor.h"

namespace graft {

inline constexpr std::int64_t kMaxGgufKeys = 1 << 16;
inline constexpr std::int64_t kMaxGgufTensors = 1 << 18;
/// In all of a file's arrays together. The largest vocabularies need 1.5 million.
inline constexpr std::int64_t kMaxGgufValues = 8 << 20;
inline constexpr std::int64_t kMaxGgufHeaderBytes = 256 << 20;
inline constexpr std::int64_t kMaxGgufShards = 4096;

/// Whether `path` is a file that begins as GGUF does, or is named so.
bool is_gguf_file(const Path& path);

/// The names of all the shards of which `name` is one ("m-00002-of-00003.gguf"), or just `name`.
std::vector<std::string> gguf_shard_names(const std::string& name);

/// A GGUF file of version 2 or 3, mapped in place. Views live as long as this does.
class Gguf {
 public:
  /// Any one shard opens them all. Throws InputError for a file that is cut off or inconsistent.
  static Gguf open(const Path& file, FileAccess access = FileAccess::InPlace);

  /// One file's bytes, which the caller keeps alive. Messages call them `source`.
  static Gguf parse(std::span<const std::byte> bytes, const std::string& source);

  /// A file that need not exist. Tensors whose values will not be read need no bytes.
  static Gguf of(std::string source, GgufMetadata metadata,
                 const std::map<std::string, StoredTensor>& tensors);

  const std::string& source() const { return source_; }
  const GgufMetadata& metadata() const { return metadata_; }

  // An absent key gives the fallback or an empty list. Without a fallback it is an InputError,
  // as a value of the wrong type always is.
  bool has(std::string_view key) const { return metadata_.contains(key); }
  std::int64_t integer(std::string_view key, std::optional<std::int64_t> fallback = {}) const;
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, std::optional<std::string_view> fallback = {}) const;
  /// All three take a single value for a list of one. Booleans count as integers.
  std::span<const std::int64_t> integers(std::string_view key) const;
  std::span<const double> reals(std::string_view key) const;
  std::span<const std::string> texts(std::string_view key) const;

  /// Throws "FILE: 'KEY' is VALUE, REASON".
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

  /// Every tensor's name, sorted, whatever its type.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return entries_.contains(name); }

  /// Its shape is row-major, the reverse of the file's. Throws InputError if the tensor is missing,
  /// or has a type that DType lacks.
  StoredTensor get(const std::string& name) const;

  /// See MappedFile.
  void release_pages() const {
    for (const MappedFile& file : files_) file.release_pages();
  }
  std::span<const MappedFile> mapped_files() const { return files_; }

 private:
  struct Entry {
    std::uint32_t type = 0;
    Shape shape;
    std::span<const std::byte> bytes;
  };

  GgufMetadata add(std::span<const std::byte> bytes, const std::string& source);
  const GgufValue* find(std::string_view key, bool required) const;

  std::string source_;
  std::vector<MappedFile> files_;
  GgufMetadata metadata_;
  std::map<std::string, Entry> entries_;
};

}  // namespace graft
