#include "native/channel.h"

#include <chrono>
#include <utility>

#include "base/json.h"

namespace graft::python {

void Channel::post(const Json& event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(dump_json(event));
  changed_.notify_all();
}

void Channel::finish() {
  const std::scoped_lock lock(mutex_);
  finished_ = true;
  changed_.notify_all();
}

std::vector<std::string> Channel::take(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [this] { return finished_ || !events_.empty(); });
  return std::exchange(events_, {});
}

Channel::Loss Channel::ask_loss(std::size_t index, const RowValues& logprobs) {
  std::unique_lock lock(mutex_);
  logprobs_ = logprobs;
  events_.push_back(dump_json(Json::array({"loss", index})));
  changed_.notify_all();
  changed_.wait(lock, [this] { return loss_ || stopped_; });
  if (!loss_) throw Interrupted();
  return std::exchange(loss_, std::nullopt).value();
}

RowValues Channel::asked_logprobs() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(logprobs_, {});
}

void Channel::answer_loss(double loss, RowValues gradient) {
  const std::scoped_lock lock(mutex_);
  loss_ = {loss, std::move(gradient)};
  changed_.notify_all();
}

void Channel::stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

Relay::Call::Call(Relay& relay, Channel& channel, OnStop on_stop) : relay_(relay) {
  const std::scoped_lock lock(relay_.mutex_);
  relay_.channel_ = &channel;
  relay_.throws_on_ = on_stop == OnStop::Throw ? std::this_thread::get_id() : std::thread::id();
}

Relay::Call::~Call() {
  const std::scoped_lock lock(relay_.mutex_);
  relay_.channel_ = nullptr;
  relay_.throws_on_ = {};
}

void Relay::notice(std::string_view message) { post(Json::array({"notice", message})); }
void Relay::warning(std::string_view message) { post(Json::array({"warning", message})); }

void Relay::progress(std::string_view task, double done, double total, std::string_view detail) {
  post(Json::array({"progress", task, done, total, detail}));
  const std::scoped_lock lock(mutex_);
  if (throws_on_ == std::this_thread::get_id() && channel_->stopped()) throw Interrupted();
}

void Relay::post(const Json& event) {
  const std::scoped_lock lock(mutex_);
  if (channel_ != nullptr) channel_->post(event);
}

}  // namespace graft::python
