#include "train/describe_run.h"

#include "base/json.h"
#include "base/paths.h"
#include "base/utf8.h"
#include "data/sources.h"

namespace graft {
namespace {

std::string last_part(const Path& path) {
  std::string name;
  utf8::append_repaired((absolute(path) / "").lexically_normal().parent_path().filename().string(),
                        name);
  return name;
}

// A report is shared, so it shows no local folders.
std::string short_data_name(const DataOptions& data) {
  std::vector<std::string> paths = data_names(data);
  for (std::string& path : paths) {
    if (path != "-" && !is_hub_data(path)) path = last_part(path);
  }
  return data_name(paths);
}

std::string setting_text(const Json& value) {
  if (value.is_string()) return value;
  if (!value.is_array()) return dump_json(value);
  std::string items;
  for (const Json& item : value) items += (items.empty() ? "" : ",") + setting_text(item);
  return items;
}

}  // namespace

RunSummary describe_run(const TrainOptions& options, const RunSettings& settings,
                        const RunRecord& record, Facts facts) {
  // A name that is no path has opened from the hub, and may end in a file's name.
  const bool on_hub = !is_present(record.model);
  RunSummary run = {.name = last_part(options.output),
                    .model = on_hub ? record.model : last_part(record.model),
                    .model_is_on_hub = on_hub && record.model.find(':') == std::string::npos,
                    .is_adapter = options.method == Method::Lora,
                    .data = short_data_name(options.data),
                    .total_steps = record.steps,
                    .unix_time = record.unix_time,
                    .wants_samples = options.report_samples > 0,
                    .facts = std::move(facts)};
  Json shown = settings.fixed;
  for (const char* name : {"raw", "system", "chat-template-kwargs"}) {
    shown[name] = settings.inputs.value(name, Json());
  }
  for (const auto& [flag, value] : shown.items()) {
    if (!value.is_null() && value != false) run.settings.emplace_back(flag, setting_text(value));
  }
  return run;
}

}  // namespace graft
