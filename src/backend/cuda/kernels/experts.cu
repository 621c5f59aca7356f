// What lies between and after the experts' GEMMs.

#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {
namespace {

struct GatePoint {
  float value;
  float gate_slope;
  float up_slope;
};

__device__ inline GatePoint gate_at(const ExpertGate& rule, float gate, float up) {
  if (rule.limit == 0) {
    const Point point = evaluate(rule.function, gate);
    return {point.value * up, point.slope * up, point.value};
  }
  // Comparisons, since fminf would drop a NaN.
  const bool gate_is_cut = gate > rule.limit;
  const bool up_is_cut = fabsf(up) > rule.limit;
  const float x = gate_is_cut ? rule.limit : gate;
  const float factor = (up_is_cut ? copysignf(rule.limit, up) : up) + 1;
  const Point point = gated(x, rule.sharpness * x, rule.sharpness);
  return {point.value * factor, gate_is_cut ? 0 : point.slope * factor,
          up_is_cut ? 0 : point.value};
}

/// Runs of gates and of ups, from a row that has them in halves or in turns.
struct Pairs {
  Run gate;
  Run up;

  static __device__ Pairs read(const Matrix& wide, const Place& place, bool interleaved) {
    if (!interleaved) {
      return {group_of(wide, place.row, 0, wide.cols / 2).run(place.col),
              group_of(wide, place.row, 1, wide.cols / 2).run(place.col)};
    }
    const Row row = row_of(wide, place.row);
    const std::array both{row.run(2 * place.col), row.run(2 * place.col + kRun)};
    return {make_run([&](int i) { return both[i / 4][2 * i % kRun]; }),
            make_run([&](int i) { return both[i / 4][2 * i % kRun + 1]; })};
  }

  __device__ void write(const Matrix& wide, const Place& place, bool interleaved) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (interleaved) {
        const Run turns =
            make_run([&](int i) { return (i % 2 == 0 ? gate : up)[4 * half + i / 2]; });
        row_of(wide, place.row).set_run(2 * place.col + Index{half} * kRun, turns);
      } else {
        group_of(wide, place.row, half, wide.cols / 2).set_run(place.col, half == 0 ? gate : up);
      }
    }
  }
};

__device__ inline float chain(const CombineGradient& op, Index slot, Index first, Index step) {
  const Row dy = row_of(op.dy, slot / op.dweights.cols);
  const Row row = row_of(op.rows, place_of(op.places, slot));
  if (step == 1) return dot(dy, row);
  float sum = 0;
  for (Index col = first; col < dy.count; col += step) sum = fmaf(dy[col], row[col], sum);
  return sum;
}

}  // namespace

// Writes whichever of `gated` and `dwide` is given.
GRAFT_KERNEL(gate_experts) {
  const Place place = own_place(job.wide.rows, job.wide.cols / 2, kRun);
  if (!place.inside) return;
  const Pairs pairs = Pairs::read(job.wide, place, job.gate.interleaved);
  const Run dy = job.dwide ? row_of(job.dgated, place.row).run(place.col) : Run{};
  Pairs gradient;
  const Run values = make_run([&](int i) {
    const GatePoint point = gate_at(job.gate, pairs.gate[i], pairs.up[i]);
    gradient.gate[i] = dy[i] * point.gate_slope;
    gradient.up[i] = dy[i] * point.up_slope;
    return point.value;
  });
  if (job.gated) row_of(job.gated, place.row).set_run(place.col, values);
  if (job.dwide) gradient.write(job.dwide, place, job.gate.interleaved);
}

GRAFT_KERNEL(combine) {
  const Place place = own_place(job.out.rows, job.out.cols, kRun);
  if (!place.inside) return;
  const Index chosen = job.chosen();
  Run sums{};
  for (Index slot = 0; slot < chosen; ++slot) {
    const float weight = job.weights ? load(job.weights, place.row, slot) : 1;
    const Run run =
        row_of(job.rows, place_of(job.places, place.row * chosen + slot)).run(place.col);
    for_run([&](int i) { sums[i] = fmaf(weight, run[i], sums[i]); });
  }
  row_of(job.out, place.row).set_run(place.col, sums, job.accumulate);
}

// A thread for each slot.
GRAFT_KERNEL(combine_gradient_serial) {
  const Index slot = own_item();
  if (slot >= job.rows.rows) return;
  store(job.dweights, slot / job.dweights.cols, slot % job.dweights.cols, chain(job, slot, 0, 1));
}

// A warp for each slot.
GRAFT_KERNEL(combine_gradient_plane) {
  static_assert(CombineGradient::kPlaneLanes == kWarp);
  const Index slot = team_item();
  if (slot >= job.rows.rows) return;
  const float sum = warp_sum(chain(job, slot, lane(), kWarp));
  if (lane() == 0) store(job.dweights, slot / job.dweights.cols, slot % job.dweights.cols, sum);
}

}  // namespace graft::cuda
