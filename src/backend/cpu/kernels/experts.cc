#include "backend/cpu/kernels/experts.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/experts.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// Columns that are held in f32 on the stack at a time.
constexpr Index kRun = 512;

HWY_INLINE void widen(Row from, Index count, float* to) {
  for_vectors(count, [&](Index at, auto extent)
                         GRAFT_LAMBDA { store(load(from, at, extent), f32_row(to), at); });
}

// A token's rows lie far apart, so each is asked for while the last token's is read.
class SlotRow {
 public:
  HWY_INLINE SlotRow(const Matrix& rows, Integers places, Index slot, Index chosen, Index col)
      : own_(row_of(rows, place_of(places, slot), col)),
        next_(rows.at(place_of(places, slot + chosen < rows.rows ? slot + chosen : slot), col)) {}

  template <class Extent>
  HWY_INLINE Floats at(Index col, Extent extent) const {
    prefetch(next_, float_bytes(own_.type, col));
    return load(own_, col, extent);
  }

 private:
  Row own_;
  const std::byte* next_;
};

void combine(const Combine& op, Index token) {
  const Index chosen = op.chosen();
  for (Index first = 0; first < op.out.cols; first += kRun) {
    const Index count = std::min(kRun, op.out.cols - first);
    HWY_ALIGN float memory[kRun];
    const Row sums = f32_row(memory);
    for (Index slot = 0; slot < chosen; ++slot) {
      const SlotRow row(op.rows, op.places, token * chosen + slot, chosen, first);
      const Floats weight = splat(op.weights ? op.weights.floats(token)[slot] : 1);
      for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
        const Floats before = slot == 0 ? splat(0) : load(sums, at);
        store(hn::MulAdd(weight, row.at(at, extent), before), sums, at);
      });
    }
    const Row out = row_of(op.out, token, first);
    const bool accumulate = op.accumulate;
    for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
      const Floats sum = load(sums, at);
      store(accumulate ? sum + load(out, at, extent) : sum, out, at, extent);
    });
  }
}

// Each chain waits for its last step, so several slots' chains run side by side.
void serial_gradient(const CombineGradient& op, Index token) {
  constexpr Index kChains = 8;
  const Index chosen = op.dweights.cols;
  for (Index slot = 0; slot < chosen; slot += kChains) {
    const Index chains = std::min(kChains, chosen - slot);
    float sums[kChains] = {};
    for (Index first = 0; first < op.dy.cols; first += kRun) {
      const Index count = std::min(kRun, op.dy.cols - first);
      HWY_ALIGN float dy[kRun];
      HWY_ALIGN float rows[kChains][kRun];
      widen(row_of(op.dy, token, first), count, dy);
      for (Index chain = 0; chain < kChains; ++chain) {
        const Index own = token * chosen + slot + std::min(chain, chains - 1);
        const SlotRow row(op.rows, op.places, own, chosen, first);
        for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
          store(row.at(at, extent), f32_row(rows[chain]), at);
        });
      }
      for (Index col = 0; col < count; ++col) {
#pragma GCC unroll 8
        for (Index chain = 0; chain < kChains; ++chain) {
          sums[chain] = __builtin_fmaf(dy[col], rows[chain][col], sums[chain]);
        }
      }
    }
    std::copy_n(sums, chains, op.dweights.floats(token) + slot);
  }
}

// Highway's MulAdd rounds twice where the hardware has no fused form.
HWY_INLINE Floats fused_multiply_add(Floats left, Floats right, Floats sum) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64
  return hn::MulAdd(left, right, sum);
#else
  HWY_ALIGN float lanes[3][kLanes];
  store(left, f32_row(lanes[0]), 0);
  store(right, f32_row(lanes[1]), 0);
  store(sum, f32_row(lanes[2]), 0);
  for (Index i = 0; i < kLanes; ++i) lanes[2][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  return load(f32_row(lanes[2]), 0);
#endif
}

float plane_dot(Row left, Row right, Index count) {
  constexpr Index kPlane = CombineGradient::kPlaneLanes;
  Floats sums[kPlane / kLanes];
  for (Floats& sum : sums) sum = splat(0);
  Index at = 0;
  while (at + kPlane <= count) {
    for (Floats& sum : sums) {
      sum = fused_multiply_add(load(left, at), load(right, at), sum);
      at += kLanes;
    }
  }
  HWY_ALIGN float lanes[kPlane];
  for (Index i = 0; i < kPlane / kLanes; ++i) store(sums[i], f32_row(lanes), i * kLanes);
  HWY_ALIGN float rest[2][kPlane];
  widen({left.data + float_bytes(left.type, at), left.type}, count - at, rest[0]);
  widen({right.data + float_bytes(right.type, at), right.type}, count - at, rest[1]);
  for (Index i = 0; i < count - at; ++i)
    lanes[i] = __builtin_fmaf(rest[0][i], rest[1][i], lanes[i]);
  for (Index apart = kPlane / 2; apart > 0; apart /= 2) {
    for (Index i = 0; i < apart; ++i) lanes[i] += lanes[i + apart];
  }
  return lanes[0];
}

void plane_gradient(const CombineGradient& op, Index token) {
  for (Index slot = 0; slot < op.dweights.cols; ++slot) {
    const Index place = place_of(op.places, token * op.dweights.cols + slot);
    op.dweights.floats(token)[slot] =
        plane_dot(row_of(op.dy, token), row_of(op.rows, place), op.dy.cols);
  }
}

// A run of one row's gate and up columns, apart and in f32.
class GateRun {
 public:
  struct Gated {
    Floats value;
    Floats gate_slope;
    Floats up_slope;
  };

  HWY_INLINE GateRun(const ClampedGate& op, Index row, Index first)
      : op_(op), row_(row), first_(first), count_(std::min(kRun, op.narrow.cols - first)) {
    if (!op.gate.interleaved) {
      widen(row_of(op.wide, row, first), count_, gate_);
      widen(row_of(op.wide, row, op.narrow.cols + first), count_, up_);
      return;
    }
    HWY_ALIGN float pairs[2 * kRun] = {};
    widen(row_of(op.wide, row, 2 * first), 2 * count_, pairs);
    for (Index i = 0; i < kRun; ++i) {
      gate_[i] = pairs[2 * i];
      up_[i] = pairs[2 * i + 1];
    }
  }

  Index count() const { return count_; }

  // The comparisons keep NaN, which Min and Max need not.
  HWY_INLINE Gated at(Index col) const {
    const Floats limit = splat(op_.gate.limit);
    const Floats raw_gate = load(f32_row(gate_), col);
    const Floats raw_up = load(f32_row(up_), col);
    const Floats gate = hn::IfThenElse(raw_gate > limit, limit, raw_gate);
    const auto up_clamped = hn::Abs(raw_up) > limit;
    const Floats up =
        hn::IfThenElse(up_clamped, hn::CopySignToAbs(limit, raw_up), raw_up) + splat(1);
    const Floats z = splat(op_.gate.sharpness) * gate;
    const Point open = sigmoid(z);
    const Floats slope = hn::MulAdd(z, open.slope, open.value);
    return {gate * open.value * up, hn::IfThenZeroElse(raw_gate > limit, slope * up),
            hn::IfThenZeroElse(up_clamped, gate * open.value)};
  }

  HWY_INLINE void replace(Index col, Floats gate, Floats up) {
    store(gate, f32_row(gate_), col);
    store(up, f32_row(up_), col);
  }

  HWY_INLINE void write(const Matrix& to) const {
    if (!op_.gate.interleaved) {
      narrow(gate_, count_, row_of(to, row_, first_));
      narrow(up_, count_, row_of(to, row_, op_.narrow.cols + first_));
      return;
    }
    HWY_ALIGN float pairs[2 * kRun];
    for (Index i = 0; i < kRun; ++i) {
      pairs[2 * i] = gate_[i];
      pairs[2 * i + 1] = up_[i];
    }
    narrow(pairs, 2 * count_, row_of(to, row_, 2 * first_));
  }

 private:
  static HWY_INLINE void narrow(const float* from, Index count, Row to) {
    for_vectors(count, [&](Index col, auto extent)
                           GRAFT_LAMBDA { store(load(f32_row(from), col), to, col, extent); });
  }

  const ClampedGate& op_;
  Index row_;
  Index first_;
  Index count_;
  HWY_ALIGN float gate_[kRun];
  HWY_ALIGN float up_[kRun];
};

void clamped_gate(const ClampedGate& op, Index row) {
  for (Index first = 0; first < op.narrow.cols; first += kRun) {
    const GateRun run(op, row, first);
    const Row y = row_of(op.narrow, row, first);
    for_vectors(run.count(), [&](Index at, auto extent)
                                 GRAFT_LAMBDA { store(run.at(at).value, y, at, extent); });
  }
}

void clamped_gate_backward(const ClampedGate& op, Index row) {
  for (Index first = 0; first < op.narrow.cols; first += kRun) {
    GateRun run(op, row, first);
    const Row dy = row_of(op.narrow, row, first);
    for_vectors(run.count(), [&](Index at, auto extent) GRAFT_LAMBDA {
      const GateRun::Gated point = run.at(at);
      const Floats own = load(dy, at, extent);
      run.replace(at, own * point.gate_slope, own * point.up_slope);
    });
    run.write(op.dwide);
  }
}

ExpertKernels make_expert_kernels() {
  return {combine, serial_gradient, plane_gradient, clamped_gate, clamped_gate_backward};
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

ExpertKernels expert_kernels(Isa isa) { return GRAFT_BUILD_FOR(isa, make_expert_kernels)(); }

}  // namespace graft::cpu
#endif
