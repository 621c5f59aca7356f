#pragma once

#include <optional>

#include "fabric/publisher.h"
#include "train/checkpoints/checkpointer.h"

namespace graft {

/// Hands a run's adapter to servers. Every rank calls it alike, and the first does the talking. The
/// arguments must outlive it.
class Publishing {
 public:
  /// Throws InputError, on all ranks, if the first cannot publish.
  Publishing(const TrainOptions& options, World& world, const TrainedTensors& tensors,
             const ParameterGroup& parameters, ResultDetails details, Reporter& reporter);

  /// Copies the values as they are after `step`, unless it has. The rest happens in the background.
  void publish(std::int64_t step);

  /// Passes on what has happened there. It involves no other rank.
  void report();

  /// Whether all servers serve the last version, for which it waits a while, or until it
  /// `gives_up`.
  bool confirm(const std::function<bool()>& gives_up);

 private:
  /// Where a piece lies in a snapshot, which holds each rank's in turn.
  struct Place {
    Json description;
    Range values;
  };

  void gather_places();
  Buffer take_snapshot() const;
  fabric::AdapterImage pack(const Buffer& snapshot) const;

  const TrainOptions& options_;
  World& world_;
  const TrainedTensors& tensors_;
  const ParameterGroup& parameters_;
  const ResultDetails details_;
  std::string token_claims_;
  std::map<std::string, std::vector<Place>> places_;
  /// Each rank's values in a snapshot.
  std::vector<Range> shares_;
  BufferRecycler snapshots_;
  BufferRecycler images_;
  std::optional<std::int64_t> published_step_;
  std::optional<fabric::Publisher> publisher_;
};

}  // namespace graft
