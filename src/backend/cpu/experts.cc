#include "backend/experts.h"

#include <atomic>

#include "backend/cpu/groups.h"
#include "backend/cpu/one_expert.h"
#include "backend/cpu/routing.h"

namespace graft::cpu {
namespace {

// An expert that needs more has columns enough for all threads, and would not stay in one's cache.
constexpr Index kMaxLoneBytes = 16 << 20;
// Reading and packing an expert's weights takes about as long as this many rows.
constexpr Index kWeightsInRows = 24;

// A thread takes whole experts, the largest first, so none waits for another between the layers.
// An expert with more than a thread's part of the work is run by all threads together.
class CpuExperts final : public ExpertOperations {
 public:
  explicit CpuExperts(const Device& device)
      : device_(device), workers_(device.workers), kernels_(expert_kernels(device.isa)) {}

  void run(const Route& op) override { run_routing(workers_, op); }
  void run(const RouteBackward& op) override { run_routing(workers_, op); }
  void run(const TallyBalance& op) override { run_routing(workers_, op); }
  void run(const BalanceGradient& op) override { run_routing(workers_, op); }
  void run(const Dispatch& op) override { dispatch(op); }
  void run(const Experts& op) override { each_expert(op, op); }
  void run(const ExpertsBackward& op) override { each_expert(op, op.forward); }

  void run(const Combine& op) override {
    workers_.for_rows(op.out.rows, op.chosen() * op.out.cols,
                      [&](Index token) { kernels_.combine(op, token); });
  }

  void run(const CombineGradient& op) override {
    const bool plane = op.strategy == MoeCombineGradientStrategy::Plane;
    const auto kernel = plane ? kernels_.plane_gradient : kernels_.serial_gradient;
    workers_.for_rows(op.dy.rows, op.dweights.cols * op.dy.cols,
                      [&](Index token) { kernel(op, token); });
  }

 private:
  struct Job {
    Index cost;
    Index expert;
  };

  template <class Op>
  void each_expert(const Op& op, const Experts& forward) {
    Index remaining = list_jobs(forward.rows);
    const Index bytes = expert_bytes(forward);
    const int threads = workers_.pool.size();
    const bool can_part = threads > 1 && bytes <= kMaxLoneBytes;
    if (can_part) make_lone_backends();

    const Crew everyone{device_.backend, &workers_, kernels_, memory_.reserve(bytes)};
    std::size_t done = 0;
    for (; done < jobs_.size() && (!can_part || jobs_[done].cost * threads > remaining); ++done) {
      run_expert(everyone, op, jobs_[done].expert);
      remaining -= jobs_[done].cost;
    }
    if (done == jobs_.size()) return;
    workers_.reserve_own(bytes);
    std::atomic<std::size_t> next = done;
    workers_.pool.run(threads, [&](Index /*task*/, int worker) {
      const Crew alone{*lone_[worker], nullptr, kernels_, workers_.own(worker)};
      for (std::size_t job = next++; job < jobs_.size(); job = next++) {
        run_expert(alone, op, jobs_[job].expert);
      }
    });
  }

  // Gives their total cost.
  Index list_jobs(const ExpertRows& rows) {
    jobs_.clear();
    jobs_.reserve(rows.experts());
    Index total = 0;
    for (Index expert = 0; expert < rows.experts(); ++expert) {
      const Index count = rows.starts[expert + 1] - rows.starts[expert];
      if (count > 0) total += jobs_.emplace_back(Job{count + kWeightsInRows, expert}).cost;
    }
    std::ranges::sort(jobs_, std::greater(), &Job::cost);
    return total;
  }

  void make_lone_backends() {
    while (std::ssize(lone_) < workers_.pool.size()) {
      lone_.push_back(make_cpu_backend(workers_.kernels.compute, device_.isa, 1, device_.dots));
    }
    for (const auto& lone : lone_) lone->allows_int8_dots = device_.backend.allows_int8_dots;
  }

  const Device& device_;
  Workers& workers_;
  const ExpertKernels kernels_;
  std::vector<Job> jobs_;
  Workspace memory_;
  // For each thread, a backend of that thread alone.
  std::vector<std::unique_ptr<Backend>> lone_;
};

}  // namespace

std::shared_ptr<ExpertOperations> make_experts(const Device& device) {
  return std::make_shared<CpuExperts>(device);
}

}  // namespace graft::cpu
