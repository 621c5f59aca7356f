#include "native/training.h"

#include "cli/train_flags.h"
#include "train/checkpoints/run_folder.h"

namespace graft::python {

void Training::open(Channel& channel, Words words) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  cli::TrainFlags given;
  std::string model;
  cli::Flags flags("train", "", std::move(words), relay_);
  given.add_files(flags, model);
  given.add(flags);
  flags.parse();
  given.settle(flags);
  if (given.ranks.value_or(1) > 1) flags.refuse_if_given("--ranks", "in Python; use the command");
  trainer_.emplace(Model::open(model, relay_, given.model_options), given.options, relay_);
}

std::string Training::step(Channel& channel) {
  // Between an update and its line in the log, the run is not fit to be left.
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  trainer_.value().end_publish_waits_when([&channel] { return channel.stopped(); });
  const auto metrics = trainer_->step([&](double /*share*/) { return !channel.stopped(); });
  if (!metrics) throw Interrupted();
  return metrics_line(*metrics);
}

void Training::save(Channel& channel) {
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  trainer_.value().end_publish_waits_when([&channel] { return channel.stopped(); });
  trainer_->save();
  trainer_->publish();
}

void Training::close(Channel& channel) {
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  output_ = trainer_.value().folder();
  std::exchange(trainer_, std::nullopt).value().close([&] { return !channel.stopped(); });
}

}  // namespace graft::python
