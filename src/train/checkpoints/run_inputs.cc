#include "train/checkpoints/run_inputs.h"

#include "base/json.h"
#include "data/sources.h"
#include "train/options.h"

namespace graft {
namespace {

Json one_or_list(const std::vector<std::string>& paths) {
  return paths.size() == 1 ? Json(paths.front()) : Json(paths);
}

}  // namespace

Json inputs_of(const TrainOptions& options) {
  const DataOptions& data = options.data;
  const ChatOptions& chat = options.chat;
  Json inputs = {{"data", one_or_list(data_names(data))}};
  const auto add = [&](const char* flag, const std::string& text) {
    if (!text.empty()) inputs[flag] = text;
  };
  add("split", data.split);
  if (data.split_by != SplitBy::Auto) inputs["split-by"] = split_by_name(data.split_by);
  add("encoding", data.encoding);
  add("prompt-column", data.prompt_column);
  add("completion-column", data.completion_column);
  add("prompt-template", data.prompt_template);
  if (!data.ignore_fields.empty()) inputs["ignore-fields"] = data.ignore_fields;
  if (!options.eval_data.empty()) {
    inputs["eval-data"] = one_or_list(data_names(eval_options(options)));
  }
  add("eval-split", options.eval_split);
  add("init-adapter", options.init_adapter.string());
  add("chat-template", chat.template_file.string());
  add("chat-template-kwargs", chat.template_kwargs);
  if (chat.system) inputs["system"] = *chat.system;
  if (!chat.allow_dropped.empty()) inputs["allow-dropped"] = chat.allow_dropped;
  if (data.raw) inputs["raw"] = true;
  if (data.skip_bad_rows) inputs["skip-bad-rows"] = true;
  if (data.max_length) inputs["max-length"] = *data.max_length;
  return inputs;
}

std::string prompt_flags(const TrainOptions& options) {
  const Json inputs = inputs_of(options);
  Json flags;
  for (const char* flag : {"raw", "system", "chat-template-kwargs"}) {
    if (inputs.contains(flag)) flags[flag] = inputs[flag];
  }
  return flags.is_null() ? "" : dump_json(flags);
}

}  // namespace graft
