// Sampling without a sort. Top-k, top-p and the draw each ask where some weights add up to a given
// sum, and a block finds that by radix selection. Its sums have a fixed order, so a draw repeats.

#include <cfloat>

#include "backend/cuda/kernels/ranking.h"

namespace graft::cuda {
namespace {

constexpr int kChunk = SampleWork::kChunk;
constexpr int kBins = SampleWork::kBins;
static_assert(kChunk == kWarp * kRun && kChunk == kBlockThreads && kBins == kWarp);

/// Of a mask that has one.
__device__ inline int lowest_lane(unsigned mask) { return __popc(~mask & (mask - 1)); }

/// exp((logit - max_logit) / temperature), or 0 if that is below `min_weight`.
struct Weights {
  float max_logit;
  float coldness = 1;
  float min_weight = 0;

  __device__ float operator()(float logit) const {
    const float weight = logit == -INFINITY ? 0 : expf((logit - max_logit) * coldness);
    return weight < min_weight ? 0 : weight;
  }
};

struct One {
  __device__ float operator()(float /*logit*/) const { return 1; }
};

__device__ inline float coldness_of(const Draw& draw) {
  return fminf(fmaxf(1 / static_cast<float>(draw.options.temperature), FLT_MIN), FLT_MAX);
}

/// This lane's part of a chunk, with -infinity past the row's end.
__device__ inline Run logits_of(const Row& logits, int chunk) {
  const int first = chunk * kChunk + lane() * kRun;
  const Run run = logits.run(first);
  return make_run([&](int i) { return first + i < logits.count ? run[i] : -INFINITY; });
}

/// A place in the order of the tokens, which has the most likely first and ties by id.
struct Cut {
  std::uint32_t rank = 0;
  int last_id = INT32_MAX;

  __device__ bool keeps(float logit, int id) const {
    const std::uint32_t own = rank_of(logit);
    return own > rank || (own == rank && id <= last_id);
  }
};

/// The first of `low` to `high` that `is_enough`, or else `high`.
template <class Test>
__device__ inline int first_enough(int low, int high, const Test& is_enough) {
  while (low < high) {
    const int middle = (low + high) / 2;
    if (is_enough(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

/// The fraction `uniform` of a positive sum, kept positive so that it takes some weight to reach.
__device__ inline float fraction_of(float total, double uniform) {
  return fmaxf(static_cast<float>(uniform * total), FLT_MIN);
}

/// The rank at which weights, added from the most likely down, reach a sum.
struct Crossing {
  std::uint32_t rank;
  /// What its own tokens have to bring.
  float missing;
};

/// It is among the ranks `low` to `high`. `for_logits(least rank, add)` has one thread call
/// `add(logit)` for each. If rounding leaves the sum short, it is the last rank with any weight.
template <class Weigh, class Visit>
__device__ inline Crossing find_crossing(float wanted, std::uint32_t low, std::uint32_t high,
                                         const Weigh& weigh, const Visit& for_logits) {
  // Each thread has a histogram of its own, which needs no atomics.
  auto* bins = reinterpret_cast<float*>(shared_memory());
  float* warp_bins = bins + kBins * kBlockThreads;
  float* own = bins + thread();
  while (low < high) {
    int shift = 0;
    while ((high - low) >> shift >= kBins) ++shift;
    for (int bin = 0; bin < kBins; ++bin) own[bin * kBlockThreads] = 0;
    for_logits(low, [&](float logit) {
      const std::uint32_t place = rank_of(logit) - low;
      if (place <= high - low) own[(place >> shift) * kBlockThreads] += weigh(logit);
    });
    __syncwarp();
    const float* lanes = bins + lane() * kBlockThreads + warp() * kWarp;
    float sum = 0;
    for (int i = 0; i < kWarp; ++i) sum += lanes[i ^ lane()];
    warp_bins[thread()] = sum;
    __syncthreads();
    float weight = 0;
    for (int i = lane(); i < kBlockThreads; i += kWarp) weight += warp_bins[i];
    __syncthreads();

    // Lane i has bin i. It sums those above, a half of the lanes at a time.
    float above = 0;
    float group = weight;
    for (int apart = 1; apart < kWarp; apart *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, group, apart);
      if ((lane() & apart) == 0) above += other;
      group += other;
    }
    const unsigned possible = __ballot_sync(kAllLanes, weight > 0 && above < wanted);
    const int bin = lowest_lane(possible);
    wanted -= warp_sum(lane() == bin ? above : 0);
    low += static_cast<std::uint32_t>(bin) << shift;
    high = static_cast<std::uint32_t>(imin(high, low + (Index{1} << shift) - 1));
  }
  return {low, wanted};
}

/// A block's row. All threads make the same calls, and get the same answers.
class Logits {
 public:
  __device__ Logits(const SampleWork& job, const Draw& draw)
      : max_logit(largest(row_of(job.maxima, blockIdx.x))),
        logits_{job.op.logits.at(draw.row), DType::F32, job.op.logits.cols},
        maxima_(floats(job.maxima, blockIdx.x)),
        chunks_(static_cast<int>(job.maxima.cols)) {}

  __device__ float operator[](int id) const { return logits_[id]; }

  /// Of all tokens, from their chunks' masses.
  __device__ float total(const float* masses, const Weights& weights) const {
    return sum_chunks(chunks_,
                      [&](Index chunk) { return masses[chunk] * weights(maxima_[chunk]); });
  }

  template <class Weigh>
  __device__ float sum(const Cut& cut, const Weigh& weigh) const {
    float own = 0;
    for_kept(cut, [&](float logit, int /*id*/) { own += weigh(logit); });
    return team_sum(own);
  }

  /// Keeps the `count` most likely, and perhaps more, without reading a chunk.
  __device__ Cut at_least(Index count) const {
    if (count > chunks_) return {};
    const auto for_maxima = [&](std::uint32_t /*min_rank*/, const auto& add) {
      for_team_columns(chunks_, 1, [&](Index chunk) { add(maxima_[chunk]); });
    };
    return {
        find_crossing(static_cast<float>(count), 0, rank_of(max_logit), One(), for_maxima).rank};
  }

  template <class Weigh>
  __device__ Crossing crossing(float wanted, const Weigh& weigh, const Cut& within) const {
    return find_crossing(wanted, within.rank, rank_of(max_logit), weigh,
                         [&](std::uint32_t min_rank, const auto& add) {
                           for_kept(min_rank == within.rank ? within : Cut{min_rank},
                                    [&](float logit, int /*id*/) { add(logit); });
                         });
  }

  /// The token with which the weights reach `wanted`.
  __device__ Cut token_reaching(float wanted, const Weights& weights, const Cut& within) const {
    const Crossing found = crossing(wanted, weights, within);
    const int first = first_tie({found.rank, -1});
    const float ties = ceilf(found.missing / weights(logits_[first]));
    if (ties <= 1) return {found.rank, first};
    const auto ties_within = [&](int last_id) {
      return sum({found.rank, last_id},
                 [&](float logit) { return rank_of(logit) == found.rank ? 1.0F : 0.0F; });
    };
    const auto last = static_cast<int>(
        imin(logits_.count - 1, found.rank == within.rank ? within.last_id : INT32_MAX));
    const float needed = fminf(ties, ties_within(last));
    return {found.rank,
            first_enough(first, last, [&](int id) { return ties_within(id) >= needed; })};
  }

  /// The first id after `cut` that has its rank. There must be one.
  __device__ int first_tie(const Cut& cut) const {
    return -static_cast<int>(max_of({cut.rank}, [&](float logit, int id) {
      return cut.keeps(logit, id) ? -INFINITY : -static_cast<float>(id);
    }));
  }

  /// The token that follows `cut`, which `within` must keep.
  __device__ Cut next(const Cut& cut, const Cut& within) const {
    const std::uint32_t rank = rank_of(max_of(
        within, [&](float logit, int id) { return cut.keeps(logit, id) ? -INFINITY : logit; }));
    return {rank, first_tie(rank == cut.rank ? cut : Cut{rank, -1})};
  }

  /// Adds up the kept weights in the order of the ids: first by chunk, and then within one.
  /// `masses` are overwritten.
  __device__ int draw_by_id(const Cut& cut, const Weights& weights, float* masses,
                            double uniform) const {
    const bool keeps_all = cut.rank == 0 && weights.min_weight == 0;
    for_team_columns(chunks_, 1, [&](Index chunk) {
      masses[chunk] = keeps_all ? masses[chunk] * weights(maxima_[chunk]) : 0;
    });
    __syncthreads();
    const auto is_open = [&](float maximum) {
      return !keeps_all && cut.keeps(maximum, 0) && weights(maximum) > 0;
    };
    for_chunks(is_open, [&](int chunk) {
      float own = 0;
      for_kept_in(chunk, cut, [&](float logit, int /*id*/) { own += weights(logit); });
      own = warp_sum(own);
      if (lane() == 0) masses[chunk] = own;
    });
    __syncthreads();
    const auto before = [&](int end) {
      return sum_chunks(end, [&](Index chunk) { return masses[chunk]; });
    };
    const float total = before(chunks_);
    const float wanted = fraction_of(total, uniform);
    const int chunk = first_enough(0, chunks_ - 1, [&](int i) { return before(i + 1) >= wanted; });

    const int id = chunk * kChunk + thread();
    const float own = id < logits_.count && cut.keeps(logits_[id], id) ? weights(logits_[id]) : 0;
    const float left = fminf(wanted - before(chunk), team_sum(own));
    return chunk * kChunk + first_enough(0, kChunk - 1, [&](int i) {
             return team_sum(thread() <= i ? own : 0) >= left;
           });
  }

  const float max_logit;

 private:
  static __device__ float largest(const Row& maxima) {
    float own = -INFINITY;
    for_team_columns(maxima.count, 1, [&](Index chunk) { own = fmaxf(own, maxima[chunk]); });
    return team_max(own);
  }

  template <class Value>
  static __device__ float sum_chunks(int end, const Value& value) {
    float own = 0;
    for_team_columns(end, 1, [&](Index chunk) { own += value(chunk); });
    return team_sum(own);
  }

  /// Has a warp call `body(chunk)` for each whose maximum `is_open`. Likely tokens have low ids, so
  /// neighbours go to different warps.
  template <class Test, class Body>
  __device__ void for_chunks(const Test& is_open, const Body& body) const {
    constexpr int kWarps = kBlockThreads / kWarp;
    for (int first = warp(); first < chunks_; first += kBlockThreads) {
      const int own = first + lane() * kWarps;
      unsigned open = __ballot_sync(kAllLanes, own < chunks_ && is_open(maxima_[own]));
      while (open != 0) {
        const int chunk = first + lowest_lane(open) * kWarps;
        open &= open - 1;
        const int next = (first + lowest_lane(open) * kWarps) * kChunk + lane() * kRun;
        if (open != 0 && next < logits_.count) prefetch(logits_.data + next * sizeof(float));
        body(chunk);
      }
    }
  }

  template <class Body>
  __device__ void for_kept_in(int chunk, const Cut& cut, const Body& body) const {
    const int first = chunk * kChunk + lane() * kRun;
    const Run run = logits_.run(first);
    for_run([&](int i) {
      if (first + i < logits_.count && cut.keeps(run[i], first + i)) body(run[i], first + i);
    });
  }

  /// Has one thread call `body(logit, id)` for each token that is kept.
  template <class Body>
  __device__ void for_kept(const Cut& cut, const Body& body) const {
    for_chunks([&](float maximum) { return rank_of(maximum) >= cut.rank; },
               [&](int chunk) { for_kept_in(chunk, cut, body); });
  }

  template <class Value>
  __device__ float max_of(const Cut& cut, const Value& value) const {
    float own = -INFINITY;
    for_kept(cut, [&](float logit, int id) { own = fmaxf(own, value(logit, id)); });
    return team_max(own);
  }

  Row logits_;
  const float* maxima_;
  int chunks_;
};

__device__ inline int draw_token(const SampleWork& job, const Draw& draw, const Logits& logits) {
  const DrawOptions& options = draw.options;
  const float max_logit = logits.max_logit;
  if (draw.given != Draw::kNoToken) return draw.given;
  if (options.temperature == 0) return logits.first_tie({rank_of(max_logit), -1});

  Cut cut;
  if (options.top_k > 0 && options.top_k < job.op.logits.cols) {
    cut = {logits.crossing(static_cast<float>(options.top_k), One(), logits.at_least(options.top_k))
               .rank};
  }
  float* masses = floats(job.masses, blockIdx.x);
  const Weights all{max_logit, coldness_of(draw)};
  const Weights kept{max_logit, all.coldness, static_cast<float>(options.min_p)};
  if (options.top_p == 1) return logits.draw_by_id(cut, kept, masses, draw.uniform);

  const float total = cut.rank == 0 ? logits.total(masses, all) : logits.sum(cut, all);
  // Tokens below this weigh less together than half of what is cut, so their chunks stay unread.
  const float light =
      static_cast<float>(1 - options.top_p) / static_cast<float>(2 * job.op.logits.cols);
  const std::uint32_t min_rank = rank_of(max_logit + logf(light) / all.coldness);
  if (min_rank > cut.rank) cut = {min_rank};
  cut = logits.token_reaching(fraction_of(total, options.top_p), all, cut);
  return logits.token_reaching(fraction_of(logits.sum(cut, kept), draw.uniform), kept, cut).last_id;
}

}  // namespace

// A warp for each draw and chunk. NaN makes the maximum infinite.
GRAFT_KERNEL(summarize_logits) {
  const Draw& draw = job.op.draws[blockIdx.y];
  const auto chunk = static_cast<int>(team_item());
  if (chunk >= job.maxima.cols) return;
  const Run logits = logits_of(row_of(job.op.logits, draw.row), chunk);
  float own = -INFINITY;
  for_run([&](int i) { own = std::isnan(logits[i]) ? INFINITY : fmaxf(own, logits[i]); });
  const float max_logit = warp_max(own);
  if (lane() == 0) *floats(job.maxima, blockIdx.y, chunk) = max_logit;
  const auto write_mass = [&](const Matrix& to, const Weights& weights) {
    float mass = 0;
    for_run([&](int i) { mass += weights(logits[i]); });
    mass = warp_sum(mass);
    if (lane() == 0) *floats(to, blockIdx.y, chunk) = mass;
  };
  if (draw.options.temperature != 0) write_mass(job.masses, {max_logit, coldness_of(draw)});
  if (draw.best_count != Draw::kUnscored) write_mass(job.plain_masses, {max_logit});
}

// A block for each draw.
GRAFT_KERNEL(sample) {
  const Draw& draw = job.op.draws[blockIdx.x];
  const Logits logits(job, draw);
  const auto write = [&](Index col, float value) {
    if (thread() == 0) *floats(job.op.results, blockIdx.x, col) = value;
  };
  const float max_logit = logits.max_logit;
  if (fabsf(max_logit) == INFINITY) return write(0, Draw::kNoToken);
  const int token = draw_token(job, draw, logits);
  write(0, static_cast<float>(token));
  if (draw.best_count == Draw::kUnscored) return;

  const float log_total = logf(logits.total(floats(job.plain_masses, blockIdx.x), {max_logit}));
  write(1, logits[token] - max_logit - log_total);
  if (draw.best_count == 0) return;
  const Cut best = logits.at_least(draw.best_count);
  Cut cut{rank_of(max_logit), -1};
  for (Index i = 1; i <= draw.best_count; ++i) {
    cut = logits.next(cut, best);
    write(2 * i, static_cast<float>(cut.last_id));
    write(2 * i + 1, logits[cut.last_id] - max_logit - log_total);
  }
}

}  // namespace graft::cuda
