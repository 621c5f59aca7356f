#pragma once

#include "config/schema.h"
#include "graft/engine.h"
#include "graft/export.h"

// The groups of options that several commands, or Python's methods, take.
namespace graft::config {

void add_model(RunSchema run, std::string& model, ModelOptions& o);
/// `usage` is a positional argument's or a flag's.
Option& add_data_paths(RunSchema run, DataOptions& o, std::string_view usage = "DATA");
void add_row_options(RunSchema run, DataOptions& o);
void add_max_length(RunSchema run, DataOptions& o);
void add_chat_options(RunSchema run, ChatOptions& o);
void add_threads(RunSchema run, int& threads);
void add_runtime_options(RunSchema run, RuntimeOptions& o);
void add_fabric(RunSchema run, Fabric& fabric);
void add_eval_options(Schema& schema, EvalOptions& o);
void add_export_options(Schema& schema, ExportOptions& o);

void add_sampling_options(Schema& schema, SamplingOptions& o);
/// Apart from those, since an answer that is only text has no place for them.
void add_logprobs(Schema& schema, SamplingOptions& o);
/// For a C++ caller. Throws InputError for a value that is out of range.
void check_sampling(SamplingOptions options);
/// Warns of the options that greedy decoding does not use.
void warn_of_unused(Schema& schema, const SamplingOptions& o, Reporter& reporter);

/// GRAFT_ADMIN_KEY, or else GRAFT_API_KEY.
std::string admin_key();

}  // namespace graft::config
