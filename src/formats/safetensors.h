#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "platform/file.h"
#include "tensor/stored_tensor.h"

namespace graft {

inline constexpr std::size_t kMaxSafetensorsHeaderBytes = 100'000'000;
inline constexpr std::size_t kMaxTensorRank = 16;
inline constexpr std::string_view kMetadataKey = "__metadata__";

/// A tensor of any type that the format has, with its name and its file for messages.
struct RawTensor {
  std::string name;
  std::string source;
  /// As the format spells it: "U8", "F8_E4M3".
  std::string type;
  Shape shape;
  std::span<const std::byte> bytes;

  /// Throws InputError unless it is F32, F16 or BF16.
  StoredTensor as_floats() const;
};

/// The tensors of one or more safetensors files, mapped in place. Views live as long as this does.
class Safetensors {
 public:
  /// Throws InputError for a file that is cut off or inconsistent.
  static Safetensors open_file(const Path& file, FileAccess access = FileAccess::InPlace);

  /// A folder's `model.safetensors`, or the shards that its index lists.
  static Safetensors open_model(const Path& folder);

  /// A file's bytes, which the caller keeps alive. Messages call them `source`.
  static Safetensors parse(std::span<const std::byte> bytes, const std::string& source);

  /// Every tensor's name, sorted, whatever its type.
  std::vector<std::string> names() const;

  /// Throws InputError if the tensor is missing or is not F32, F16 or BF16. Such types are an
  /// error only here, since old model files carry integer buffers that nothing reads. The bytes
  /// may have any alignment: older writers did not pad the header.
  StoredTensor get(const std::string& name) const { return get_raw(name).as_floats(); }
  RawTensor get_raw(const std::string& name) const;

  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  /// See MappedFile.
  void release_pages() const {
    for (const MappedFile& file : files_) file.release_pages();
  }
  std::span<const MappedFile> mapped_files() const { return files_; }

 private:
  struct Entry {
    std::string type;
    Shape shape;
    std::span<const std::byte> bytes;
    std::size_t source = 0;
  };

  void add(std::span<const std::byte> bytes, const std::string& source);

  std::string name_;
  std::vector<MappedFile> files_;
  std::vector<std::string> sources_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace graft
