#include "export/destination.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/paths.h"
#include "base/units.h"
#include "formats/gguf.h"
#include "formats/model_files.h"
#include "formats/write_safetensors.h"
#include "lora/adapter.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStagingPrefix = ".graft-export.";
constexpr const char* kConfigFile = "config.json";

bool is_staging(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with(kStagingPrefix) && name.ends_with(AtomicFile::kSuffix);
}

/// The lock lasts as long as its process, however that ends.
FileDescriptor lock_folder(const Path& path) {
  FileDescriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  return folder && ::flock(folder.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(folder)
                                                                 : FileDescriptor();
}

void remove_abandoned_staging(const Path& folder) {
  for (const Path& entry : entries_of(folder)) {
    // An empty one may be about to be locked.
    if (!is_staging(entry) || entries_of(entry).empty()) continue;
    std::error_code ignored;
    if (const FileDescriptor lock = lock_folder(entry)) fs::remove_all(entry, ignored);
  }
}

/// Whether an export might write a file of this name, or a reader might take it for the model's.
bool is_model_file(const std::string& name) {
  return is_weights_file(name) || !select_settings_files(std::span(&name, 1)).empty() ||
         name == "preprocessor_config.json" || name == "processor_config.json";
}

std::vector<Path> files_of(const Path& input) {
  std::vector<Path> files;
  if (!is_folder(input)) {
    for (const std::string& shard : gguf_shard_names(input)) files.emplace_back(shard);
  }
  for (const std::string& name : list_model_folder(input)) {
    if (is_model_file(name) || name.ends_with(".safetensors") || name.ends_with(".json")) {
      files.push_back(input / name);
    }
  }
  return files;
}

void check_name(const Path& path) {
  if (path.empty() || path == "-") fail_input("an export needs a path to go to; give one with -o");
  for (Path above = folder_of(path); above.has_relative_path(); above = above.parent_path()) {
    if (is_present(above) && !is_folder(above)) {
      fail_input("cannot write {}: {} is not a folder", path.string(), above.string());
    }
  }
}

[[noreturn]] void refuse_input(const Path& path) {
  fail_input("{} is what the export reads, and is never replaced; name another output",
             path.string());
}

}  // namespace

void check_output_file(const Path& path, std::span<const Path> inputs, bool overwrite) {
  check_name(path);
  if (is_folder(path) || !path.has_filename()) {
    fail_input("{} is a folder; name a file, such as {}", path.string(),
               (path / "model.gguf").string());
  }
  if (!is_present(path)) return;
  for (const Path& input : inputs) {
    for (const Path& file : files_of(input)) {
      if (is_same_file(file, path)) refuse_input(path);
    }
  }
  std::error_code ignored;
  if (fs::is_other(path, ignored)) {
    fail_input("{} is a device or a pipe; name a regular file", path.string());
  }
  if (!overwrite) fail_input("{} exists; name another output, or add --overwrite", path.string());
}

void check_output_folder(const Path& path, std::span<const Path> inputs, bool overwrite) {
  check_name(path);
  if (!is_present(path)) return;
  if (!is_folder(path)) fail_input("{} is a file; --format hf needs a folder", path.string());
  for (const Path& input : inputs) {
    if (is_same_file(input, path)) refuse_input(path);
    // The source may be made of links into this folder.
    for (const Path& file : files_of(input)) {
      std::error_code ignored;
      if (is_same_file(fs::canonical(file, ignored).parent_path(), path) && is_folder(input)) {
        refuse_input(path);
      }
    }
  }
  if (is_adapter_folder(path)) {
    fail_input("{} holds an adapter, which transformers would apply again; name another folder",
               path.string());
  }
  if (!overwrite && !std::ranges::all_of(entries_of(path), is_staging)) {
    fail_input("{} is not empty; name another folder, or add --overwrite", path.string());
  }
}

void check_free_space(const Path& folder, Index bytes) {
  std::error_code error;
  const fs::space_info disk = fs::space(folder, error);
  // Some network file systems report a capacity of 0.
  if (error || disk.capacity == 0 || std::cmp_less_equal(bytes, disk.available)) return;
  fail(
      "the export needs {}, but its disk has {} free; make room, or choose another place or a "
      "smaller --type",
      format_bytes_rounded_up(bytes), format_bytes(disk.available));
}

MadeFolders::MadeFolders(const Path& folder) {
  for (Path path = folder; path.has_relative_path() && !is_present(path);
       path = path.parent_path()) {
    made_.push_back(path);
  }
  try {
    make_folder(folder);
  } catch (const Error&) {
    remove_empty();
    throw;
  }
}

MadeFolders::~MadeFolders() { remove_empty(); }

void MadeFolders::remove_empty() const {
  for (const Path& path : made_) ::rmdir(path.c_str());
}

StagedFolder::StagedFolder(const Path& target)
    : target_(target.has_filename() ? target : target.parent_path()),
      in_place_(is_folder(target_)),
      path_(in_place_ ? target_ : folder_of(target_)),
      parents_(path_) {
  remove_abandoned_staging(path_);
  const Path stem = path_ / fmt::format("{}{}", kStagingPrefix, ::getpid());
  // Other threads, and processes of other machines, may have the same number.
  for (int attempt = 0;; ++attempt) {
    path_ = fmt::format("{}.{}{}", stem.string(), attempt, AtomicFile::kSuffix);
    if (::mkdir(path_.c_str(), 0777) == 0) break;
    if (errno != EEXIST) fail("cannot write {}: {}", target_.string(), errno_text());
  }
  lock_ = lock_folder(path_);
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

void StagedFolder::commit() {
  if (!in_place_) {
    rename_durably(path_, target_);
    path_.clear();
    return;
  }
  // The config goes first and comes last, so that a mix of two models never opens.
  std::vector<std::string> earlier = list_model_folder(target_);
  earlier.insert(earlier.begin(), kConfigFile);
  for (const std::string& name : earlier) {
    std::error_code error;
    if (is_model_file(name)) fs::remove(target_ / name, error);
    if (error) fail("cannot remove {}: {}", (target_ / name).string(), error.message());
  }
  for (const std::string& name : list_model_folder(path_)) {
    make_folder(folder_of(target_ / name));
    if (name != kConfigFile) rename_durably(path_ / name, target_ / name);
  }
  rename_durably(path_ / kConfigFile, target_ / kConfigFile);
}

}  // namespace graft
