#include "train/options.h"

#include <algorithm>
#include <cmath>

#include "backend/precision.h"
#include "base/paths.h"
#include "data/sources.h"
#include "formats/http.h"
#include "platform/error.h"

namespace graft {
namespace {

// Far above real use, and low enough that no product of two overflows.
constexpr std::int64_t kMaxCount = 2'000'000'000;
constexpr std::size_t kMaxServers = 256;

void require(bool holds, std::string_view flag, std::string_view range) {
  if (!holds) fail_input("{} must be {}", flag, range);
}

void require_count(std::optional<std::int64_t> value, std::string_view flag,
                   std::int64_t most = kMaxCount) {
  require(!value || (*value >= 1 && *value <= most), flag, fmt::format("from 1 to {}", most));
}

void require_positive(std::optional<double> value, std::string_view flag) {
  require(!value || (std::isfinite(*value) && *value > 0), flag, "above 0");
}

void require_not_negative(double value, std::string_view flag) {
  require(std::isfinite(value) && value >= 0, flag, "0 or more");
}

void require_fraction(double value, std::string_view flag) {
  require(value >= 0 && value < 1, flag, "at least 0 and below 1");
}

void check_ranges(const TrainOptions& options) {
  require_count(options.rank, "--rank", kMaxLoraRank);
  require_positive(options.alpha, "--alpha");
  require_fraction(static_cast<float>(options.dropout), "--dropout");
  require_count(options.batch_size, "--batch-size");
  require_count(options.micro_tokens, "--micro-tokens");
  require_positive(options.epochs, "--epochs");
  require_count(options.steps, "--steps");
  require_not_negative(peak_learning_rate(options), "--lr");
  require_fraction(options.beta1, "--betas");
  require_fraction(options.beta2, "--betas");
  require_positive(static_cast<float>(options.epsilon), "--eps");
  require_not_negative(options.warmup, "--warmup");
  require(options.warmup < 1 ||
              (options.warmup == std::floor(options.warmup) && options.warmup <= kMaxCount),
          "--warmup", "a whole number of steps, or a share below 1");
  require_not_negative(options.weight_decay, "--weight-decay");
  require_not_negative(options.clip, "--clip");
  require_not_negative(static_cast<float>(options.router_aux_loss), "--router-aux-loss");
  require(options.memory_limit.value_or(1) > 0, "--memory-limit", "above 0");
  require_fraction(options.eval_fraction, "--eval-fraction");
  require_count(options.eval_every, "--eval-every");
  require_count(options.save_every, "--save-every");
  const std::int64_t samples = options.report_samples.value_or(0);
  require(samples >= 0 && samples <= 64, "--report-samples", "from 0 to 64");
  require(options.parallel.rank_timeout >= 2, "--rank-timeout", "2 seconds or more");
  require_count(options.publish.every, "--publish-every");
  const double timeout = options.publish.timeout.value_or(0);
  require(timeout >= 0 && timeout <= 86400, "--publish-timeout", "from 0 to 86400 seconds");
}

void check_publishing(const TrainOptions& options) {
  const PublishOptions& publish = options.publish;
  const auto refuse = [&](bool given, std::string_view flag) {
    if (given && publish.urls.empty()) fail_input("{} has no effect without --publish", flag);
  };
  refuse(!publish.name.empty(), "--publish-name");
  refuse(publish.every.has_value(), "--publish-every");
  refuse(publish.timeout.has_value(), "--publish-timeout");
  refuse(publish.fabric != Fabric::Auto, "--fabric");
  if (publish.urls.empty()) return;
  if (options.method == Method::Full) {
    fail_input("--publish hands over adapters, and --method full makes none; leave one out");
  }
  require(publish.urls.size() <= kMaxServers, "--publish", "given at most 256 times");
  for (const std::string& url : publish.urls) base_url(url);
}

void check_combinations(const TrainOptions& options) {
  const auto refuse = [](bool given, std::string_view flag, std::string_view why) {
    if (given) fail_input("{} has no effect {}; leave one out", flag, why);
  };
  const bool full = options.method == Method::Full;
  const bool continues = !options.init_adapter.empty();
  if (full || continues) {
    const std::string_view why =
        full ? "with --method full" : "with --init-adapter, which has its own";
    refuse(options.rank.has_value(), "--rank", why);
    refuse(options.alpha.has_value(), "--alpha", why);
    refuse(options.rslora, "--rslora", why);
    refuse(!options.targets.empty(), "--targets", why);
  }
  refuse(full && options.dropout > 0, "--dropout", "with --method full");
  refuse(full && options.runtime.quantize != Quantize::None, "--quantize",
         "with --method full, which freezes no weight");
  refuse(full && is_8_bit(options.runtime.precision),
         fmt::format("--precision {}", precision_name(options.runtime.precision)),
         "with --method full, which freezes no weight");
  refuse(full && continues, "--init-adapter", "with --method full");
  refuse(options.steps && options.epochs, "--epochs", "with --steps");
  refuse(options.resume && options.overwrite, "--overwrite", "with --resume");
  refuse(!options.eval_data.empty() && options.eval_fraction > 0, "--eval-fraction",
         "with --eval-data");
  if (options.eval_every && options.eval_data.empty() && options.eval_fraction == 0) {
    fail_input("--eval-every has no effect without --eval-data or --eval-fraction");
  }
  if (std::ranges::count(data_paths(options.data), "-") > 0 &&
      std::ranges::count(data_paths(eval_options(options)), "-") > 0) {
    fail_input("standard input cannot be both the data and --eval-data");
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
        "--eval-split has no effect unless the data to validate on is a folder or a hub dataset; "
        "leave it out");
  }
  const auto or_train = [](const std::string& split) { return split.empty() ? "train" : split; };
  const std::string split = or_train(options.data.split);
  for (const std::string& path : data_paths(options.data)) {
    for (const std::string& eval : eval_paths) {
      if (eval == path && can_have_splits(path) && split == or_train(options.eval_split)) {
        fail_input(
            "the split '{}' of {} would be both trained and validated on; name another with "
            "--eval-split",
            split, path);
      }
      if (options.data.split.empty() && eval != "-" && !is_hub_data(eval) &&
          folder_leads_to(path, eval)) {
        fail_input(
            "--eval-data {} lies in {}, so it would be trained on too; name the files to train on, "
            "or their --split",
            eval, path);
      }
    }
  }
  for (const std::string& path : all_data_paths(options)) {
    if (!folder_leads_to(path, options.output)) continue;
    fail_input("{} lies in {}, so the run's own files would be read as data; choose another -o",
               options.output.string(), path);
  }
}

}  // namespace

DataOptions eval_options(const TrainOptions& options) {
  DataOptions eval = options.data;
  eval.path = options.eval_data;
  eval.contents = options.eval_contents;
  eval.more_paths = options.more_eval_data;
  eval.split = options.eval_split;
  return eval;
}

std::vector<std::string> all_data_paths(const TrainOptions& options) {
  std::vector<std::string> paths = data_paths(options.data);
  for (const std::string& path : data_paths(eval_options(options))) paths.push_back(path);
  return paths;
}

void check_settings(const TrainOptions& options) {
  check_ranges(options);
  check_combinations(options);
  check_publishing(options);
}

void check_options(const TrainOptions& options) {
  check_settings(options);
  if (options.output.empty()) fail_input("name a folder for the result with -o");
  check_data_stays_apart(options);
  if (!options.publish.urls.empty()) check_adapter_name(published_name(options));
}

std::string published_name(const TrainOptions& options) {
  if (!options.publish.name.empty()) return options.publish.name;
  return (absolute(options.output) / "").lexically_normal().parent_path().filename();
}

void check_options_fit(const TrainOptions& options, const ModelWeights& model,
                       const AdapterData* adapter, Reporter& reporter) {
  const auto refuse = [&](bool given, std::string_view flag) {
    if (!given || has_experts(model.spec())) return;
    fail_input("{} has no effect, since {} has no experts; leave it out", flag,
               model.path().string());
  };
  refuse(options.moe_combine_gradient.has_value(), "--moe-combine-gradient");
  refuse(options.router_aux_loss > 0, "--router-aux-loss");
  const auto weights_input = [](const BlockSpec& block) {
    const auto* layer = std::get_if<ExpertsSpec>(&block.feed_forward);
    return layer != nullptr && layer->weights_input;
  };
  if (options.moe_combine_gradient && std::ranges::any_of(model.spec().blocks, weights_input)) {
    reporter.warning(
        "--moe-combine-gradient has no effect: this model weights its experts' input, not their "
        "output");
  }
  if (adapter != nullptr) check_dropout(*adapter, model, options.dropout);
}

double peak_learning_rate(const TrainOptions& options) {
  return options.learning_rate.value_or(options.method == Method::Full ? 2e-5 : 2e-4);
}

NewAdapter new_adapter_settings(const TrainOptions& options) {
  const Index rank = options.rank.value_or(16);
  return {
      .targets = options.targets.empty() ? std::vector<std::string>{"all-linear"} : options.targets,
      .rank = rank,
      .alpha = options.alpha.value_or(2.0 * static_cast<double>(rank)),
      .rslora = options.rslora,
      .seed = options.seed};
}

}  // namespace graft
