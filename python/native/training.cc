#include "native/training.h"

#include "train/checkpoints/run_folder.h"

namespace graft::python {

void Training::open(Channel& channel, Keywords keywords, const Data& data,
                    const std::optional<Data>& eval_data) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  // As keywords, they win over a config file's.
  keywords["data"] = data.paths;
  if (eval_data) keywords["eval_data"] = eval_data->paths;
  config::TrainCommand given = train_options(keywords, relay_);
  given.options.data.contents = data.contents;
  if (eval_data) given.options.eval_contents = eval_data->contents;
  trainer_.emplace(Model::open(given.model, relay_, given.model_options), given.options, relay_);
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
