#include <algorithm>

#include "backend/precision.h"
#include "base/paths.h"
#include "config/training.h"
#include "data/sources.h"
#include "formats/http.h"
#include "platform/error.h"
#include "train/options.h"

namespace graft::config {
namespace {

constexpr std::size_t kMaxServers = 256;

void check_publishing(const TrainOptions& options) {
  const std::vector<std::string>& urls = options.publish.urls;
  if (!urls.empty() && options.method == Method::Full) {
    fail_input("@publish hands over adapters, and @method=full makes none; leave one out");
  }
  if (urls.size() > kMaxServers) fail_input("@publish takes at most {} URLs", kMaxServers);
  for (const std::string& url : urls) base_url(url);
}

void check_combinations(Schema& schema, const TrainOptions& o) {
  const auto refuse = [&](bool applies, const std::vector<const char*>& names, const char* when) {
    if (!applies) return;
    for (const char* name : names) schema.refuse_if_given(name, when);
  };
  const bool full = o.method == Method::Full;
  const std::vector shape = {"rank", "alpha", "rslora", "targets"};
  refuse(full, shape, "with @method=full");
  refuse(full, {"dropout", "init-adapter"}, "with @method=full");
  refuse(full, {"quantize"}, "with @method=full, which freezes no weight");
  refuse(!o.init_adapter.empty(), shape, "with @init-adapter, which has its own");
  refuse(o.steps.has_value(), {"epochs"}, "with @steps");
  refuse(o.resume, {"overwrite"}, "with @resume");
  refuse(!o.eval_data.empty(), {"eval-fraction"}, "with @eval-data");
  refuse(o.eval_data.empty() && o.eval_fraction == 0, {"eval-every"},
         "without @eval-data or @eval-fraction");
  refuse(o.publish.urls.empty(), {"publish-name", "publish-every", "publish-timeout", "fabric"},
         "without @publish");
  if (full && is_8_bit(o.runtime.precision)) {
    fail_input(
        "@precision={} has no effect with @method=full, which freezes no weight; leave it out",
        precision_name(o.runtime.precision));
  }
  if (std::ranges::count(data_paths(o.data), "-") > 0 &&
      std::ranges::count(data_paths(eval_options(o)), "-") > 0) {
    fail_input("standard input cannot be both the data and @eval-data");
  }
}

/// Whether reading `folder` would come upon `path`, which need not exist yet.
bool folder_leads_to(const Path& folder, const Path& path) {
  if (!is_folder(folder)) return false;
  std::error_code unknown;
  const Path way =
      weakly_canonical(absolute(path), unknown).lexically_relative(canonical(folder, unknown));
  // That is so of `.`, `..` and what is hidden.
  const auto is_passed_over = [](const Path& part) { return part.string().starts_with('.'); };
  return !way.empty() && std::none_of(way.begin(), way.end(), is_passed_over);
}

void check_data_stays_apart(const TrainOptions& options) {
  const std::vector<std::string> eval_paths = data_paths(eval_options(options));
  if (!options.eval_split.empty() && std::ranges::none_of(eval_paths, can_have_splits)) {
    fail_input(
        "@eval-split has no effect unless the data to validate on is a folder or a hub dataset; "
        "leave it out");
  }
  const auto or_train = [](const std::string& split) { return split.empty() ? "train" : split; };
  const std::string split = or_train(options.data.split);
  for (const std::string& path : data_paths(options.data)) {
    for (const std::string& eval : eval_paths) {
      if (eval == path && can_have_splits(path) && split == or_train(options.eval_split)) {
        fail_input(
            "the split '{}' of {} would be both trained and validated on; name another with "
            "@eval-split",
            split, path);
      }
      if (options.data.split.empty() && eval != "-" && !is_hub_data(eval) &&
          folder_leads_to(path, eval)) {
        fail_input(
            "@eval-data {} lies in {}, so it would be trained on too; name the files to train on, "
            "or their @split",
            eval, path);
      }
    }
  }
  for (const std::string& path : all_data_paths(options)) {
    if (!folder_leads_to(path, options.output)) continue;
    fail_input(
        "{} lies in {}, so the run's own files would be read as data; choose another @output",
        options.output.string(), path);
  }
}

}  // namespace

void check_settings(const TrainOptions& options) {
  TrainCommand command;
  Schema schema;
  command.declare(schema);
  // A struct does not say what was given, so that is whatever differs from its default.
  std::vector<Json> defaults;
  for (const Option& entry : schema.options()) defaults.push_back(entry.get());
  command.options = options;
  auto standard = defaults.begin();
  for (Option& entry : schema.options()) entry.given = entry.get() != *standard++;
  schema.check_ranges();
  check_combinations(schema, options);
  check_publishing(options);
}

void check_options(const TrainOptions& options) {
  check_settings(options);
  if (options.output.empty()) fail_input("name a folder for the result with @output");
  check_data_stays_apart(options);
  if (!options.publish.urls.empty()) check_adapter_name(published_name(options));
}

}  // namespace graft::config
