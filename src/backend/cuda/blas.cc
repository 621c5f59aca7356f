#include "backend/cuda/blas.h"

#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <map>
#include <optional>

#include "backend/cuda/libraries.h"
#include "platform/error.h"

namespace graft::cuda {
namespace {

// clang-format off
#define GRAFT_BLAS_FUNCTIONS(X) \
  X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetVersion) X(cublasLtGetStatusString) \
  X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
  X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) \
  X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) \
  X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmul)
// clang-format on

struct Functions {
  GRAFT_BLAS_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
};

const Functions& blas() {
  static const Functions kLoaded = [] {
    const SharedLibrary library = load_blas();
    Functions functions;
    GRAFT_BLAS_FUNCTIONS(GRAFT_BIND_FUNCTION)
    return functions;
  }();
  return kLoaded;
}

void check_blas(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt failed to {}: {}", what, blas().cublasLtGetStatusString(status));
}

struct Destroy {
  void operator()(cublasLtHandle_t handle) const { blas().cublasLtDestroy(handle); }
  void operator()(cublasLtMatmulDesc_t matmul) const { blas().cublasLtMatmulDescDestroy(matmul); }
  void operator()(cublasLtMatrixLayout_t layout) const {
    blas().cublasLtMatrixLayoutDestroy(layout);
  }
  void operator()(cublasLtMatmulPreference_t wishes) const {
    blas().cublasLtMatmulPreferenceDestroy(wishes);
  }
};

template <class Handle>
using Held = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

template <class Handle, class... Args, class... Given>
Held<Handle> create(cublasStatus_t (*make)(Handle*, Args...), Given... given) {
  Handle handle = nullptr;
  check_blas(make(&handle, given...), "start");
  return Held<Handle>(handle);
}

Held<cublasLtHandle_t> start_blas() {
  cublasLtHandle_t handle = nullptr;
  const cublasStatus_t status = blas().cublasLtCreate(&handle);
  if (status == CUBLAS_STATUS_SUCCESS) return Held<cublasLtHandle_t>(handle);
  fail_input("cuBLASLt {} does not start ({}); {}", Blas::version(),
             blas().cublasLtGetStatusString(status),
             status == CUBLAS_STATUS_ALLOC_FAILED
                 ? "see nvidia-smi for other programs"
                 : how_to_update_blas(static_cast<int>(blas().cublasLtGetVersion() / 10000)));
}

// What its manual advises for Hopper.
constexpr std::uint64_t kWorkspaceBytes = 32 << 20;

/// A matrix as cuBLAS sees its memory, which is by columns.
struct Stored {
  DType type;
  Index rows;
  Index cols;
  Index leading;
  /// Whether that is the matrix itself, and not its transpose.
  bool by_columns;
  std::uint32_t alignment;

  static Stored of(const Matrix& m) {
    const Matrix lines = m.row_major() ? m : m.transposed();
    const Index leading = std::max(lines.row_stride, lines.cols);
    // Its kernels ask for 16 bytes at most, so more would only make more plans.
    const auto bits = reinterpret_cast<std::uintptr_t>(m.data) | float_bytes(m.type, leading) | 16;
    return {m.type, lines.cols, lines.rows, leading, !m.row_major(), 1U << std::countr_zero(bits)};
  }

  Held<cublasLtMatrixLayout_t> layout() const {
    return create(blas().cublasLtMatrixLayoutCreate, type == DType::F32 ? CUDA_R_32F : CUDA_R_16BF,
                  rows, cols, leading);
  }

  auto operator<=>(const Stored&) const = default;
};

/// A row-major output is its transpose by columns, so cuBLAS is asked for b' a'.
using Problem = std::array<Stored, 3>;

struct Plan {
  Held<cublasLtMatmulDesc_t> matmul;
  std::array<Held<cublasLtMatrixLayout_t>, 3> layouts;
  std::optional<cublasLtMatmulAlgo_t> algorithm;
};

}  // namespace

class Blas::State {
 public:
  explicit State(Context& context)
      : handle_(start_blas()), workspace_(context.allocate(kWorkspaceBytes)) {}

  const Plan& plan(const BlasGemm& gemm) {
    // Each micro-batch length brings its own.
    constexpr std::size_t kMaxPlans = 1 << 14;
    const Problem problem{Stored::of(gemm.b), Stored::of(gemm.a), Stored::of(gemm.out)};
    if (const auto known = plans_.find(problem); known != plans_.end()) return known->second;
    if (plans_.size() == kMaxPlans) plans_.clear();
    return plans_.emplace(problem, make_plan(problem)).first->second;
  }

  void run(const BlasGemm& gemm, CUstream stream) {
    const auto& [matmul, layouts, algorithm] = plan(gemm);
    if (!algorithm) fail("cuBLASLt no longer takes a GEMM that it took");
    const float beta = gemm.accumulate ? 1 : 0;
    check_blas(
        blas().cublasLtMatmul(handle_.get(), matmul.get(), &gemm.alpha, gemm.b.data,
                              layouts[0].get(), gemm.a.data, layouts[1].get(), &beta, gemm.out.data,
                              layouts[2].get(), gemm.out.data, layouts[2].get(), &*algorithm,
                              workspace_.get(), kWorkspaceBytes, stream),
        "multiply");
  }

 private:
  Plan make_plan(const Problem& problem) const {
    Plan plan{create(blas().cublasLtMatmulDescCreate, CUBLAS_COMPUTE_32F, CUDA_R_32F),
              {problem[0].layout(), problem[1].layout(), problem[2].layout()}};
    const auto turn = [&](cublasLtMatmulDescAttributes_t which, const Stored& factor) {
      const std::int32_t operation = factor.by_columns ? CUBLAS_OP_T : CUBLAS_OP_N;
      check_blas(blas().cublasLtMatmulDescSetAttribute(plan.matmul.get(), which, &operation,
                                                       sizeof operation),
                 "describe a GEMM");
    };
    turn(CUBLASLT_MATMUL_DESC_TRANSA, problem[0]);
    turn(CUBLASLT_MATMUL_DESC_TRANSB, problem[1]);

    const auto wishes = create(blas().cublasLtMatmulPreferenceCreate);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
      check_blas(
          blas().cublasLtMatmulPreferenceSetAttribute(wishes.get(), which, &value, sizeof value),
          "take a preference");
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    // The other schemes round partial sums to the output's type.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem[0].alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem[1].alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem[2].alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem[2].alignment);

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = blas().cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), plan.matmul.get(), plan.layouts[0].get(), plan.layouts[1].get(),
        plan.layouts[2].get(), plan.layouts[2].get(), wishes.get(), 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return plan;
    check_blas(status, "choose a kernel");
    if (found > 0) plan.algorithm = best.algo;
    return plan;
  }

  Held<cublasLtHandle_t> handle_;
  Buffer workspace_;
  std::map<Problem, Plan> plans_;
};

Blas::Blas(Context& context) : state_(std::make_unique<State>(context)) {}
Blas::~Blas() = default;

std::string Blas::version() {
  const std::size_t number = blas().cublasLtGetVersion();
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

bool Blas::takes(const BlasGemm& gemm) { return state_->plan(gemm).algorithm.has_value(); }
void Blas::run(const BlasGemm& gemm, CUstream stream) { state_->run(gemm, stream); }

}  // namespace graft::cuda
