#pragma once

#include <string>
#include <vector>

#include "families/architecture.h"
#include "parallel/mesh.h"

namespace graft {

/// Consecutive places along one axis of a tensor.
struct AxisRun : Range {
  /// How many neighbours in the tensor group hold this same run.
  int copies = 1;
};
/// Ascending.
using AxisRuns = std::vector<AxisRun>;

Index total_count(const AxisRuns& runs);

/// What one rank of a tensor group and of an expert group has of a module. A column layer has some
/// outputs, and a row layer some inputs; no runs mean all.
struct ModuleCut {
  AxisRuns outputs;
  AxisRuns inputs;
  /// For the kind Experts.
  Range experts;
  /// It lies within split work, so each rank gets only a partial sum of the gradient of what all
  /// hold.
  bool within_split = false;
};

/// What one rank has of a model, before that is sharded among those that take different rows.
struct ModelShard {
  /// With this rank's heads and widths. To the decoder it is a model like any other.
  ModelSpec spec;
  Range blocks;
  Range vocabulary;
  /// One for each of the model's modules, this stage's or not.
  std::vector<ModuleCut> cuts;

  bool embeds() const { return blocks.first == 0; }
  bool has_head() const { return blocks.end() == std::ssize(spec.blocks); }
  /// Below 0 for a module of an earlier stage, 0 for this one's, and above for a later one's.
  int stage_of(const ModuleSpec& module) const;
};

ModelShard shard_model(const Architecture& model, const Mesh& mesh);

/// Why that many ranks cannot split the model's tensors, or nothing.
std::string obstacle_to_tensor_split(const ModelSpec& spec, int ranks);

/// The weights that a token is multiplied by, in the blocks or in the head.
Index active_weights(const Architecture& model, bool of_head);

}  // namespace graft
