#include "native/channel.h"

#include <chrono>
#include <utility>

#include "base/json.h"

namespace graft::python {

void Channel::post(const Json& event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(dump_json(event));
  changed_.notify_one();
}

void Channel::finish() {
  const std::scoped_lock lock(mutex_);
  finished_ = true;
  changed_.notify_one();
}

std::vector<std::string> Channel::take(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [this] { return finished_ || !events_.empty(); });
  return std::exchange(events_, {});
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
