#include "export/destination.h"

#include <algorithm>
#include <utility>

#include "adapters/adapter.h"
#include "adapters/peft_config.h"
#include "base/paths.h"
#include "base/units.h"
#include "chat/usage/usage.h"
#include "formats/gguf.h"
#include "formats/model_files.h"
#include "formats/write_safetensors.h"
#include "platform/error.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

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
  if (!overwrite) fail_input("{} exists; name another output, or add @overwrite", path.string());
}

void check_output_folder(const Path& path, std::span<const Path> inputs, bool overwrite,
                         Holding holding) {
  check_name(path);
  if (!is_present(path)) return;
  if (!is_folder(path)) fail_input("{} is a file; this format needs a folder", path.string());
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
  if (holding == Holding::Model && is_adapter_folder(path)) {
    fail_input("{} holds an adapter, which transformers would apply again; name another folder",
               path.string());
  }
  if (holding == Holding::Adapter && is_file(path / "config.json")) {
    fail_input("{} holds a model, which an adapter does not replace; name another folder",
               path.string());
  }
  if (is_file(path / "run.json")) {
    fail_input("{} holds a training run, which an export does not replace; name another folder",
               path.string());
  }
  if (!overwrite && !std::ranges::all_of(entries_of(path), is_staging)) {
    fail_input("{} is not empty; name another folder, or add @overwrite", path.string());
  }
}

void check_free_space(const Path& folder, Index bytes) {
  std::error_code error;
  const fs::space_info disk = fs::space(folder, error);
  // Some network file systems report a capacity of 0.
  if (error || disk.capacity == 0 || std::cmp_less_equal(bytes, disk.available)) return;
  fail(
      "the export needs {}, but its disk has {} free; make room, or choose another place or a "
      "smaller @type",
      format_bytes_rounded_up(bytes), format_bytes(disk.available));
}

bool is_model_file(const std::string& name) {
  return is_weights_file(name) || !select_settings_files(std::span(&name, 1)).empty() ||
         name == "additional_chat_templates" || name == "preprocessor_config.json" ||
         name == "processor_config.json" || name == kUsageFile || name == kAdapterWeightsFile ||
         name == kAdapterConfigFile;
}

}  // namespace graft
