#include "train/options.h"

#include <algorithm>

#include "data/sources.h"
#include "platform/error.h"

namespace graft {

DataOptions eval_options(const TrainOptions& options) {
  DataOptions eval = options.data;
  eval.path = options.eval_data;
  eval.more_paths = options.more_eval_data;
  eval.split = options.eval_split;
  eval.contents = options.eval_contents;
  return eval;
}

std::vector<std::string> all_data_paths(const TrainOptions& options) {
  std::vector<std::string> paths = data_paths(options.data);
  for (const std::string& path : data_paths(eval_options(options))) paths.push_back(path);
  return paths;
}

std::string published_name(const TrainOptions& options) {
  if (!options.publish.name.empty()) return options.publish.name;
  return (absolute(options.output) / "").lexically_normal().parent_path().filename();
}

void check_options_fit(const TrainOptions& options, const ModelWeights& model,
                       const AdapterData* adapter, Reporter& reporter) {
  const auto refuse = [&](bool given, std::string_view name) {
    if (!given || has_experts(model.spec())) return;
    fail_input("{} has no effect, since {} has no experts; leave it out", option(name),
               model.path().string());
  };
  refuse(options.moe_combine_gradient.has_value(), "moe-combine-gradient");
  refuse(options.router_aux_loss > 0, "router-aux-loss");
  const auto weights_input = [](const BlockSpec& block) {
    const auto* layer = std::get_if<ExpertsSpec>(&block.feed_forward);
    return layer != nullptr && layer->weights_input;
  };
  if (options.moe_combine_gradient && std::ranges::any_of(model.spec().blocks, weights_input)) {
    reporter.warning(format_message(
        "@moe-combine-gradient has no effect: this model weights its experts' input, not their "
        "output"));
  }
  if (adapter != nullptr) check_dropout(*adapter, model, options.dropout);
}

OptimizerOptions optimizer_options(const TrainOptions& options, double learning_rate) {
  return {options.optimizer, learning_rate,        options.beta1, options.beta2,
          options.epsilon,   options.weight_decay, options.clip};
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
