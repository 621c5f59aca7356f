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
  const PublishOptions& publish = options.publish;
  const auto refuse = [&](bool given, std::string_view name) {
    if (given && publish.urls.empty())
      fail_input("{} has no effect without @publish", option(name));
  };
  refuse(!publish.name.empty(), "publish-name");
  refuse(publish.every.has_value(), "publish-every");
  refuse(publish.timeout.has_value(), "publish-timeout");
  refuse(publish.fabric != Fabric::Auto, "fabric");
  if (publish.urls.empty()) return;
  if (options.method == Method::Full) {
    fail_input("@publish hands over adapters, and @method=full makes none; leave one out");
  }
  if (publish.urls.size() > kMaxServers) fail_input("@publish takes at most {} URLs", kMaxServers);
  for (const std::string& url : publish.urls) base_url(url);
}

void check_combinations(const TrainOptions& options) {
  const auto refuse = [](bool given, std::string_view name, std::string_view why) {
    if (given) fail_input("{} has no effect {}; leave one out", option(name), spell_options(why));
  };
  const bool full = options.method == Method::Full;
  const bool continues = !options.init_adapter.empty();
  if (full || continues) {
    const std::string_view why =
        full ? "with @method=full" : "with @init-adapter, which has its own";
    refuse(options.rank.has_value(), "rank", why);
    refuse(options.alpha.has_value(), "alpha", why);
    refuse(options.rslora, "rslora", why);
    refuse(!options.targets.empty(), "targets", why);
  }
  refuse(full && options.dropout > 0, "dropout", "with @method=full");
  refuse(full && options.runtime.quantize != Quantize::None, "quantize",
         "with @method=full, which freezes no weight");
  if (full && is_8_bit(options.runtime.precision)) {
    fail_input(
        "@precision={} has no effect with @method=full, which freezes no weight; leave one out",
        precision_name(options.runtime.precision));
  }
  refuse(full && continues, "init-adapter", "with @method=full");
  refuse(options.steps && options.epochs, "epochs", "with @steps");
  refuse(options.resume && options.overwrite, "overwrite", "with @resume");
  refuse(!options.eval_data.empty() && options.eval_fraction > 0, "eval-fraction",
         "with @eval-data");
  if (options.eval_every && options.eval_data.empty() && options.eval_fraction == 0) {
    fail_input("@eval-every has no effect without @eval-data or @eval-fraction");
  }
  if (std::ranges::count(data_paths(options.data), "-") > 0 &&
      std::ranges::count(data_paths(eval_options(options)), "-") > 0) {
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
            "eval-split",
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
  TrainCommand command{options};
  Schema schema;
  command.declare(schema);
  schema.check_ranges();
  check_combinations(options);
  check_publishing(options);
}

void check_options(const TrainOptions& options) {
  check_settings(options);
  if (options.output.empty()) fail_input("name a folder for the result with @output");
  check_data_stays_apart(options);
  if (!options.publish.urls.empty()) check_adapter_name(published_name(options));
}

}  // namespace graft::config
