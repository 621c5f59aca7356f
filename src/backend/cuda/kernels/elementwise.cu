#include "backend/cuda/kernels/decoding.h"
#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {
namespace {

/// Decoding takes so many registers that copies of floats have a kernel without it.
template <bool Decodes>
__device__ inline Run read_across(const Matrix& from, Index row, Index col) {
  const auto read = [&](Index first, Index count) {
    return Decodes ? decode_run(from, row, first, count)
                   : load_run(from.type, from.at(row, first), count);
  };
  if (from.row_major()) return read(col, from.cols - col);
  return make_run([&](int i) { return col + i < from.cols ? read(col + i, 1)[0] : 0.0F; });
}

template <bool Decodes>
__device__ inline void copy_run(const Copy& op, Index step, Index col) {
  const Index from = op.from_rows.empty() ? step : op.from_rows[step];
  const Index to = op.to_rows.empty() ? step : op.to_rows[step];
  const float scale = op.row_scales ? op.scale * load(op.row_scales, step) : op.scale;
  Run values = read_across<Decodes>(op.from, from, col);
  for_run([&](int i) { values[i] *= scale; });
  if (op.to.row_major()) return row_of(op.to, to).set_run(col, values, op.accumulate);
  for_run([&](int i) {
    if (col + i < op.to.cols) store(op.to, to, col + i, values[i], op.accumulate);
  });
}

template <bool Decodes>
__device__ inline void copy_rows(const RowCopy& job) {
  const bool chained = !job.firsts.empty();
  const Place place =
      own_place(chained ? std::ssize(job.firsts) : job.op.count(), job.op.to.cols, kRun);
  if (!place.inside) return;
  for (Index step = chained ? job.firsts[place.row] : place.row; step >= 0;) {
    copy_run<Decodes>(job.op, step, place.col);
    step = chained ? job.next[step] : -1;
  }
}

__device__ inline Run ones_unless(const Matrix& m, const Place& place) {
  return m ? row_of(m, place.row).run(place.col) : make_run([](int /*i*/) { return 1.0F; });
}

}  // namespace

GRAFT_KERNEL_WITH(copy, kBlockThreads, 4) { copy_rows<false>(job); }
GRAFT_KERNEL_WITH(copy_quantized, kBlockThreads, 2) { copy_rows<true>(job); }

GRAFT_KERNEL_WITH(stack, kBlockThreads, 2) {
  const Matrix& from = job.from[blockIdx.y];
  const Place place = own_place(from.rows, from.cols, kRun);
  if (!place.inside) return;
  row_of(job.to, blockIdx.y * from.rows + place.row)
      .set_run(place.col, read_across<true>(from, place.row, place.col));
}

GRAFT_KERNEL(copy_words) {
  if (own_item() < std::ssize(job.from)) job.to[own_item()] = job.from[own_item()];
}

GRAFT_KERNEL(fill) {
  const Place place = own_place(job.to.rows, job.to.cols, kRun);
  if (!place.inside) return;
  row_of(job.to, place.row).set_run(place.col, make_run([&](int /*i*/) { return job.value; }));
}

GRAFT_KERNEL(activate) {
  const Place place = own_place(job.x.rows, job.x.cols, kRun);
  if (!place.inside) return;
  const Run x = row_of(job.x, place.row).run(place.col);
  const Run up = ones_unless(job.up, place);
  const Run y = make_run([&](int i) {
    return up[i] * (job.function == Nonlinearity::SoftCap ? soft_capped(x[i], job.soft_cap)
                                                          : evaluate(job.function, x[i]).value);
  });
  row_of(job.y, place.row).set_run(place.col, y);
}

GRAFT_KERNEL(activate_backward) {
  const Place place = own_place(job.x.rows, job.x.cols, kRun);
  if (!place.inside) return;
  const Run x = row_of(job.x, place.row).run(place.col);
  const Run up = ones_unless(job.up, place);
  const Run dy = row_of(job.dy, place.row).run(place.col);
  Run dx;
  Run dup;
  for_run([&](int i) {
    const Point point = evaluate(job.function, x[i]);
    dx[i] = dy[i] * up[i] * point.slope;
    dup[i] = dy[i] * point.value;
  });
  row_of(job.dx, place.row).set_run(place.col, dx);
  if (job.dup) row_of(job.dup, place.row).set_run(place.col, dup);
}

GRAFT_KERNEL(drop_out) {
  const Place place = own_place(job.from.rows, job.from.cols, kRun);
  if (!place.inside) return;
  const std::uint64_t key = job.row_key(place.row);
  const float factor = 1 / (1 - job.rate);
  const Run x = row_of(job.from, place.row).run(place.col);
  const Run y =
      make_run([&](int i) { return job.keeps(key, place.col + i) ? x[i] * factor : 0.0F; });
  row_of(job.to, place.row).set_run(place.col, y, job.accumulate);
}

GRAFT_KERNEL(rope_table) {
  const Index pairs = std::ssize(job.frequencies);
  const Place place = own_place(job.table.rows, pairs);
  if (!place.inside) return;
  // In double precision, since f32's sine may be two units off, and the table is small.
  const double angle = static_cast<float>(job.positions[place.row]) * job.frequencies[place.col];
  store(job.table, place.row, place.col, static_cast<float>(cos(angle)));
  store(job.table, place.row, pairs + place.col, static_cast<float>(sin(angle)));
}

// A thread rotates kRun pairs of one head.
GRAFT_KERNEL(rope) {
  const Index pairs = job.table.cols / 2;
  const Index heads = job.x.cols / job.head_size;
  const Place place = own_place(job.x.rows * heads, pairs, kRun);
  if (!place.inside) return;
  const Index token = place.row / heads;
  const Run cosines = group_of(job.table, token, 0, pairs).run(place.col);
  const Run sines = group_of(job.table, token, 1, pairs).run(place.col);
  const Matrix rotated =
      job.x.block(token, 1, place.row % heads * job.head_size + job.first_col, 2 * pairs);
  const auto rotate = [&](int i, float& low, float& high) {
    const float cosine = job.magnitude * cosines[i];
    const float sine = (job.inverse ? -job.magnitude : job.magnitude) * sines[i];
    const float first = fmaf(low, cosine, -high * sine);
    high = fmaf(high, cosine, low * sine);
    low = first;
  };
  if (job.interleaved) {
    const Row both = row_of(rotated, 0);
    std::array<Run, 2> x{both.run(2 * place.col), both.run(2 * place.col + kRun)};
    for_run([&](int i) { rotate(i, x[i / 4][2 * i % kRun], x[i / 4][2 * i % kRun + 1]); });
    both.set_run(2 * place.col, x[0]);
    both.set_run(2 * place.col + kRun, x[1]);
    return;
  }
  Run low = group_of(rotated, 0, 0, pairs).run(place.col);
  Run high = group_of(rotated, 0, 1, pairs).run(place.col);
  for_run([&](int i) { rotate(i, low[i], high[i]); });
  group_of(rotated, 0, 0, pairs).set_run(place.col, low);
  group_of(rotated, 0, 1, pairs).set_run(place.col, high);
}

GRAFT_KERNEL_WITH(update, kBlockThreads, 4) {
  const Update& op = job.op;
  const Index col = own_item() * kRun;
  if (col >= op.weights.cols) return;
  Run direction = row_of(op.gradient, 0).run(col);
  for_run([&](int i) { direction[i] *= op.gradient_scale; });
  if (op.first_moment) {
    Run first = row_of(op.first_moment, 0).run(col);
    Run second = row_of(op.second_moment, 0).run(col);
    for_run([&](int i) {
      const float gradient = direction[i];
      first[i] = fmaf(job.first_share, gradient - first[i], first[i]);
      second[i] = fmaf(job.second_share, fmaf(gradient, gradient, -second[i]), second[i]);
      direction[i] = first[i] * job.first_correction /
                     (sqrtf(second[i] * job.second_correction) + job.epsilon);
    });
    row_of(op.first_moment, 0).set_run(col, first);
    row_of(op.second_moment, 0).set_run(col, second);
  }
  Run weights = row_of(op.weights, 0).run(col);
  for_run([&](int i) {
    weights[i] = fmaf(-job.rate, fmaf(job.decay, weights[i], direction[i]), weights[i]);
  });
  row_of(op.weights, 0).set_run(col, weights);
  row_of(op.gradient, 0).set_run(col, {});
}

}  // namespace graft::cuda
