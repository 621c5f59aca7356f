#pragma once

#include <optional>

#include "graft/trainer.h"
#include "native/channel.h"
#include "native/keywords.h"

namespace graft::python {

/// A Trainer, whose steps end early once their channel is stopped.
class Training {
 public:
  void open(Channel& channel, Keywords keywords, const Data& data,
            const std::optional<Data>& eval_data);

  std::int64_t steps_done() const { return trainer_.value().steps_done(); }
  std::int64_t total_steps() const { return trainer_.value().total_steps(); }
  /// After `close`.
  const std::filesystem::path& output() const { return output_; }

  /// The step's metrics, as JSON text.
  std::string step(Channel& channel);
  /// Saves and publishes a run that has stopped early.
  void save(Channel& channel);
  void close(Channel& channel);
  /// After a failure: nothing more is written.
  void discard() { trainer_.reset(); }

 private:
  Relay relay_;
  std::filesystem::path output_;
  std::optional<Trainer> trainer_;
};

}  // namespace graft::python
