#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "platform/file.h"

// Which files make up a Hugging Face model, whether on the disk or on the hub.
namespace graft {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

/// Whether `name`, joined to a folder, names something inside that folder.
bool stays_inside(std::string_view name);

/// The relative names of the files in `folder` and in its immediate subfolders.
std::vector<std::string> list_model_folder(const Path& folder);

/// The configs, tokenizer files and templates among `names`.
std::vector<std::string> select_settings_files(std::span<const std::string> names);

/// An index's tensor names, by shard. Every shard's name stays inside the index's folder.
std::map<std::string, std::vector<std::string>> read_weights_index(const Path& index);

bool has_gguf_ending(std::string_view name);

/// A line for each GGUF model among `names`, after `prefix`. A split one is named once.
std::string list_gguf_models(std::string_view prefix, std::span<const std::string> names);

/// Throws InputError saying what `model`, which has the files `names`, holds in place of weights.
/// `separator` joins it to a file's name.
[[noreturn]] void refuse_missing_weights(std::string_view model, std::span<const std::string> names,
                                         char separator = '/');

/// For a GGUF file where safetensors should be.
[[noreturn]] void refuse_gguf(std::string_view name);

}  // namespace graft
