// tour MODEL DATA OUTPUT trains an adapter for three steps, and looks at it through the library.

#include <graft/checkpoint.h>
#include <graft/engine.h>
#include <graft/error.h>
#include <graft/lora.h>
#include <graft/moe.h>
#include <graft/parallel.h>
#include <graft/trainer.h>

#include <algorithm>
#include <iostream>

namespace {

class Log final : public graft::Reporter {
 public:
  void warning(std::string_view message) override { std::cerr << "warning: " << message << "\n"; }
};

void train(const graft::Model& model, graft::TrainOptions options, Log& log) {
  options.steps = 3;
  options.rank = 4;
  options.parallel.memory = graft::MemoryConfig{.use_orig_params = true};
  graft::Trainer trainer(model, options, log);
  while (!trainer.finished()) {
    trainer.step();
    const graft::ShardStepResult whole = graft::combine(trainer.shard_results());
    std::cout << "loss " << whole.loss << "\n";
  }
  std::move(trainer).close();
}

void use(const graft::Model& model, const graft::Adapter& adapter, Log& log) {
  graft::LoraSlotPool pool(model, 1, {.max_rank = 8});
  pool.load(0, adapter);
  const auto region = pool.region(0, "model.layers.0.self_attn.q_proj", graft::LoraAbKind::A);
  std::cout << "bytes " << region.size() << "\n";

  graft::Engine engine(model, {.adapter = adapter}, log);
  const std::vector<graft::Message> chat = {{"user", "Hello"}};
  const std::vector<graft::Prompt> prompts = {engine.chat_prompt(chat)};
  std::cout << "answer " << engine.generate(prompts, {.max_tokens = 16}).front().text << "\n";
}

}  // namespace

int main(int count, char** words) try {
  if (count != 4) throw graft::InputError("usage: tour MODEL DATA OUTPUT");
  Log log;
  const graft::Model model = graft::Model::open(words[1], log);
  const graft::GgufView view(model, log, graft::Recompute::AsForward);
  std::cout << "tensors " << view.tensors().size() << "\n";

  graft::TrainOptions options = {.data = {.path = words[2]}, .output = words[3]};
  const auto counts_experts = [](const auto& key) { return key.first.ends_with(".expert_count"); };
  if (std::ranges::any_of(view.metadata(), counts_experts)) {
    options.moe_combine_gradient = graft::MoeCombineGradientStrategy::Plane;
  }
  train(model, options, log);
  use(model, graft::Adapter::open(options.output, model, log), log);
} catch (const graft::InputError& error) {
  std::cerr << error.what() << "\n";
  return 2;
}
