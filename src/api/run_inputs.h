#pragma once

#include "api/run_claim.h"
#include "api/text_front_end.h"

namespace graft {

/// The weights that a run starts from, and its rows. Reading them involves no other rank.
struct RunInputs {
  /// `runtime` has each `auto` answered that a resumed run settled.
  RunInputs(const Model& model, const TrainOptions& options, const RuntimeOptions& runtime,
            const RunClaim& claim, bool leads, Reporter& reporter);

  /// Absent for full tuning.
  std::optional<AdapterData> adapter;
  /// With the adapter's vocabulary.
  ModelWeights base;
  /// The base as it runs, or the checkpoint that full tuning goes on from.
  std::optional<ModelWeights> running;

  std::optional<Dataset> data;
  std::optional<Dataset> eval_data;
  /// What goes with the result.
  SavedUsage usage;
  /// Absent if the rows needed no tokenizer.
  std::optional<ChatFormat> chat;

 private:
  void open_weights(const Model& model, const TrainOptions& options, const RunClaim& claim,
                    Reporter& reporter);
  void read_data(const Model& model, const TrainOptions& options, const RunClaim& claim,
                 int threads, Reporter& reporter);
};

}  // namespace graft
