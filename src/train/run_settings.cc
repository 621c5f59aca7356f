#include <algorithm>
#include <array>

#include "base/json.h"
#include "train/options.h"

namespace graft {

Json fixed_settings(const TrainOptions& options) {
  constexpr std::array<const char*, 3> kSchedules = {"cosine", "linear", "constant"};
  Json settings;
  settings["method"] = options.method == Method::Full ? "full" : "lora";
  if (options.method == Method::Lora) {
    settings["dropout"] = options.dropout;
    settings["init-adapter"] = !options.init_adapter.empty();
  }
  if (options.method == Method::Lora && options.init_adapter.empty()) {
    NewAdapter adapter = new_adapter_settings(options);
    std::ranges::sort(adapter.targets);
    settings["rank"] = adapter.rank;
    settings["alpha"] = adapter.alpha;
    settings["rslora"] = adapter.rslora;
    settings["targets"] = adapter.targets;
  }
  constexpr std::array<const char*, 4> kQuantize = {nullptr, "q8_0", "q4_k", "nf4"};
  const char* quantize = kQuantize.at(static_cast<std::size_t>(options.runtime.quantize));
  // Null is also what a run that lacks the key reads as.
  settings["quantize"] = quantize != nullptr ? Json(quantize) : Json();
  settings["recompute"] =
      options.runtime.recompute == Recompute::AsConverted ? Json("as-converted") : Json();
  settings["batch-size"] = options.batch_size;
  settings["seed"] = options.seed;
  settings["no-shuffle"] = !options.shuffle;
  settings["optimizer"] = options.optimizer == Optimizer::Sgd ? "sgd" : "adamw";
  settings["lr"] = peak_learning_rate(options);
  if (options.optimizer == Optimizer::AdamW) {
    settings["betas"] = {options.beta1, options.beta2};
    settings["eps"] = options.epsilon;
  }
  settings["schedule"] = kSchedules.at(static_cast<std::size_t>(options.schedule));
  settings["warmup"] = options.warmup;
  settings["weight-decay"] = options.weight_decay;
  settings["clip"] = options.clip;
  settings["eval-fraction"] = options.eval_fraction;
  settings["router-aux-loss"] =
      options.router_aux_loss > 0 ? Json(options.router_aux_loss) : Json();
  settings["moe-combine-gradient"] =
      options.moe_combine_gradient == MoeCombineGradientStrategy::Plane ? Json("plane") : Json();
  return settings;
}

Json shared_settings(const TrainOptions& options) {
  const auto if_any = [](const auto& value) { return value ? Json(*value) : Json(); };
  const auto name = [](auto choice, std::initializer_list<const char*> names) {
    return std::data(names)[static_cast<std::size_t>(choice)];
  };
  const ParallelOptions& parallel = options.parallel;
  Json settings = fixed_settings(options);
  settings.update(Json{{"steps", if_any(options.steps)},
                       {"epochs", if_any(options.epochs)},
                       {"micro-tokens", if_any(options.micro_tokens)},
                       {"checkpointing", name(options.checkpointing, {"auto", "on", "off"})},
                       {"eval-every", if_any(options.eval_every)},
                       {"save-every", if_any(options.save_every)},
                       {"publish", options.publish.urls},
                       {"publish-every", if_any(options.publish.every)},
                       {"resume", options.resume},
                       {"no-share-prefixes", !options.share_prefixes},
                       {"shard", name(parallel.shard, {"full", "grad-op", "none", "hybrid"})},
                       {"shard-group", if_any(parallel.shard_group)},
                       {"tensor-parallel", parallel.tensor_parallel},
                       {"expert-parallel", parallel.expert_parallel},
                       {"pipeline-parallel", parallel.pipeline_parallel},
                       {"limit-all-gathers", parallel.memory.limit_all_gathers},
                       {"use-orig-params", parallel.memory.use_orig_params},
                       {"offload-to-cpu", parallel.memory.offload_to_cpu},
                       {"keep-partial-output", parallel.keep_partial_output}});
  return settings;
}

}  // namespace graft
