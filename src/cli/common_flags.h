#pragma once

#include <filesystem>

#include "cli/flags.h"
#include "graft/engine.h"

// The groups of flags that several commands take.
namespace graft::cli {

void add_model_argument(Flags& flags, std::string& model);
void add_other_base_flag(Flags& flags, ModelOptions& options);
void add_data_argument(Flags& flags, DataOptions& data);
/// A positional argument or a flag that names the data.
Flag& add_data_paths(Flags& flags, std::string_view usage, DataOptions& data,
                     std::string_view help);

void add_row_flags(Flags& flags, DataOptions& data);
void add_max_length_flag(Flags& flags, DataOptions& data);
void add_chat_flags(Flags& flags, ChatOptions& chat);
void add_threads_flag(Flags& flags, int& threads);
void add_runtime_flags(Flags& flags, RuntimeOptions& runtime);

void add_sampling_flags(Flags& flags, SamplingOptions& sampling);
/// Warns about the flags that a greedy choice does not use.
void check_sampling_flags(const Flags& flags, const SamplingOptions& sampling, Reporter& reporter);

/// What the commands that run a model name.
struct EngineFlags {
  std::string model;
  ModelOptions model_options;
  std::filesystem::path adapter;
  EngineOptions options;

  void add_adapter(Flags& flags);
  /// Adds the groups for conversations and hardware.
  void add_options(Flags& flags);

  Engine open(Reporter& reporter) const;
};

void add_fabric_flag(Flags& flags, Fabric& fabric);

/// It may be repeated, and each value may be a list.
void add_list_flag(Flags& flags, std::string_view usage, std::vector<std::string>& items,
                   std::string_view help);

/// Empty if it is not set.
std::string from_environment(const char* name);
/// GRAFT_ADMIN_KEY, or else GRAFT_API_KEY.
std::string admin_key();

}  // namespace graft::cli
