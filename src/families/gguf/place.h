#pragma once

// Where and how GGUF keeps each module of a model.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "families/architecture.h"
#include "families/stored_form.h"

namespace graft {

class Gguf;

/// A tensor that holds a run of a module's outputs, numbered in their stored order. Where the
/// outputs come in groups, it holds that run of each.
struct GgufPiece {
  /// "blk.0.attn_q", without its ending.
  std::string name;
  Index first = 0;
  Index count = 0;
  /// Each group's matrix is [in, count].
  bool transposed = false;
};

/// A tensor that holds the rows of two linear layers, in place of a tensor for each.
struct GgufJoint {
  std::string name;
  /// Where this module's begin, and how many both have.
  Index first = 0;
  Index rows = 0;
};

struct GgufPlace {
  /// Of the module as a whole. It is also its piece's, if it has only one.
  std::string name;
  /// One, or two that share the outputs.
  std::vector<GgufPiece> pieces;
  /// The experts, or the heads of a linear layer that is cut head by head. 0 for neither.
  Index groups = 0;
  std::optional<GgufJoint> joint;
  /// What follows a piece's name. A bias's is always ".bias".
  std::string_view ending = ".weight";
  /// The form of the whole, before it is cut. A linear layer is then [out, in], and experts are
  /// [experts, out, in].
  StoredForm form;
  /// The file holds -exp of each value.
  bool as_decay = false;
  /// The converter keeps the weight in F32, whatever type is asked for.
  bool stays_f32 = false;

  /// Whether the converter computes its values, rather than moving them.
  bool is_computed() const { return as_decay || form.offset != 0; }
  /// What it computes, and the way back.
  float stored_value(float model) const;
  float model_value(float stored) const;

  /// Makes two pieces of the one, named `head` and `tail` within the module's block. The second
  /// begins at output `at`.
  void split(std::string_view head, Index at, std::string_view tail);

  /// The tensor that holds a piece's weight, alone or not.
  std::string weight_name(const GgufPiece& piece) const {
    return (joint ? joint->name : piece.name) + std::string(ending);
  }
  /// The shape of a piece's weight, and of its bias.
  Shape weight_shape(const ModuleSpec& module, const GgufPiece& piece) const;
  Shape bias_shape(const GgufPiece& piece) const;
};

/// One for each module: as `file` has them, or without one as the converter writes them.
std::vector<GgufPlace> gguf_places(const Architecture& model, const Gguf* file = nullptr);

/// Changes a spec that was read from a config, so that the decoder takes the weights in the orders
/// of `places`.
void fit_spec_to_places(Architecture& model, const std::vector<GgufPlace>& places);

}  // namespace graft
