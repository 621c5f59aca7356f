#include "api/internals.h"

namespace graft {

Job::Job() : state_(std::make_shared<State>()) {}

Job Job::join(double rank_timeout) {
  Job job;
  job.state_->world.join(rank_timeout);
  return job;
}

bool Job::has_launcher() { return World::has_launcher(); }
int Job::rank() const { return state_->world.group().rank; }
int Job::size() const { return state_->world.group().size; }
void Job::together(const std::function<void()>& work) const { state_->world.together(work); }
bool Job::any(bool holds) const { return state_->world.any(holds); }
bool Job::failed_together() const { return state_->world.failed_together(); }
void Job::abort(std::string_view message) const { state_->world.abort(message); }

}  // namespace graft
