#pragma once

#include <array>

#include "ops/pass.h"

// LoRA, forward and backward, for each segment of a batch. With u = scale * dropout(x) A', a linear
// layer's output is x W' + u B'.

namespace graft {

/// Independent GEMMs, gathered to run as few operations. Any may run as soon as the next is added.
class Gemms {
 public:
  explicit Gemms(Pass& pass) : pass_(pass) {}

  Gemm& add(const Gemm& gemm) {
    if (count_ == list_.size()) run();
    return list_[count_++] = gemm;
  }

  void run() {
    if (count_ > 0) pass_.run(Matmul{std::span(list_).first(std::exchange(count_, 0))});
  }

 private:
  Pass& pass_;
  std::array<Gemm, 16> list_;
  std::size_t count_ = 0;
};

/// gradient += left' right
inline Gemm weight_gradient(const Matrix& gradient, const Matrix& left, const Matrix& right) {
  return Gemm{.out = gradient, .accumulate = true}.add(left.transposed(), right);
}

/// What all segments' adapters add to one module. It holds u, and so goes on the tape.
class LoraUpdate {
 public:
  /// One segment's part.
  struct Part {
    Range range;
    Lora lora;

    Matrix rows(const Matrix& all) const { return all.row_range(range.first, range.count); }
    /// Of u or its gradient, which are as wide as the highest rank.
    Matrix narrow(const Matrix& all) const { return rows(all).col_range(0, lora.rank()); }
  };

  LoraUpdate() = default;
  /// The module reads `rows` tokens or outputs, with `rows_each` rows for each of them.
  LoraUpdate(Pass& pass, const Module& module, Index rows, Index rows_each = 1);

  explicit operator bool() const { return static_cast<bool>(u_); }
  const Matrix& u() const { return u_; }
  /// Set if one adapter has all rows. Its terms then join the base's GEMM, which saves a pass over
  /// the output.
  const Lora* fused() const { return fused_; }

  template <class Body>
  void for_each(const Body& body) const {
    for (const Segment& segment : u_ ? segments_ : std::span<const Segment>()) {
      const auto [first, count] = of_tokens_ ? segment.tokens : segment.outputs;
      const Lora lora = segment.lora_of(*module_);
      if (lora && count > 0) body(Part{{first * rows_each_, count * rows_each_}, lora});
    }
  }

  // A linear layer. `first` is the first of the module's outputs that `gemm`, `y` or `dy` has.

  void find_u(Pass& pass, const Matrix& x, Gemms& gemms) const;
  void add_if_fused(Gemm& gemm, Index first) const;
  /// For layers that read `x`, after their base's GEMMs.
  static void add_unfused(Pass& pass, const Matrix& x, std::span<const LoraUpdate> updates,
                          std::span<const Matrix> ys, Index first = 0);

  /// Finds `du`, or adds to it, and adds to B's gradient.
  void backward_b(const Matrix& dy, Index first, const Matrix& du, Gemms& gemms) const;
  void backward_a(Pass& pass, const Matrix& x, const Matrix& du, Gemms& gemms) const;
  /// dx += dropout(du A)
  void add_input_gradient(Pass& pass, const Matrix& du, const Matrix& dx) const;

  // An embedding table. Its caller fills u with A's rows, and adds du to their gradients.

  void add_looked_up(Pass& pass, const Matrix& y, float scale) const;
  /// Gives du, in f32 and without `scale`.
  Matrix backward_looked_up(Pass& pass, const Matrix& dy, float scale) const;

 private:
  void drop_out(Pass& pass, const Part& part, const Matrix& from, const Matrix& to,
                bool accumulate) const;
  Matrix input_of(Pass& pass, const Part& part, const Matrix& x) const;

  const Module* module_ = nullptr;
  std::span<const Segment> segments_;
  bool of_tokens_ = true;
  Index rows_each_ = 1;
  const Lora* fused_ = nullptr;
  Matrix u_;
};

}  // namespace graft
