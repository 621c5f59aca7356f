// A stand-in for cuBLASLt, with the calls that Graft makes, as cublasLt.h documents them. It goes
// by the descriptors alone, and refuses what it does not know.

#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

#include <array>
#include <cstring>

#include "emulation/device.h"
#include "tensor/dtype.h"

using namespace graft::emulation;

namespace {

/// By columns, which is the default order.
struct Layout {
  cudaDataType type;
  std::uint64_t rows;
  std::uint64_t cols;
  std::uint64_t leading;

  std::size_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  std::size_t bytes() const { return ((cols - 1) * leading + rows) * element_bytes(); }
  bool operator==(const Layout&) const = default;

  float get(const void* data, std::size_t row, std::size_t col) const {
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[col * leading + row];
    return graft::bf16_to_f32(static_cast<const std::uint16_t*>(data)[col * leading + row]);
  }

  void set(void* data, std::size_t row, std::size_t col, float value) const {
    if (type == CUDA_R_32F) {
      static_cast<float*>(data)[col * leading + row] = value;
    } else {
      static_cast<std::uint16_t*>(data)[col * leading + row] = graft::f32_to_bf16(value);
    }
  }

  /// Its columns, or its rows, one after the other.
  std::vector<float> lines(const void* data, bool by_rows) const {
    std::vector<float> values(rows * cols);
    for (std::size_t col = 0; col < cols; ++col) {
      for (std::size_t row = 0; row < rows; ++row) {
        values[by_rows ? row * cols + col : col * rows + row] = get(data, row, col);
      }
    }
    return values;
  }
};

struct Description {
  std::int32_t turn_a = CUBLAS_OP_N;
  std::int32_t turn_b = CUBLAS_OP_N;
};

/// It is also what an algorithm remembers.
struct Preference {
  std::uint64_t workspace = 0;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<std::uint32_t, 4> alignments{256, 256, 256, 256};
};

template <class Own, class Handle>
Own& as(Handle handle) {
  return *reinterpret_cast<Own*>(handle);
}

template <class Own, class Handle>
cublasStatus_t create(Handle* handle, const Own& own) {
  *handle = reinterpret_cast<Handle>(new Own(own));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Own, class Handle>
cublasStatus_t destroy(Handle handle) {
  delete &as<Own>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Value>
cublasStatus_t assign(Value& to, const void* from, std::size_t bytes) {
  if (bytes != sizeof to) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&to, from, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Problem {
  Description description;
  std::array<Layout, 4> layouts;

  Problem(cublasLtMatmulDesc_t matmul, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
          cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d)
      : description(as<Description>(matmul)),
        layouts{as<Layout>(a), as<Layout>(b), as<Layout>(c), as<Layout>(d)} {}

  bool turns_a() const { return description.turn_a == CUBLAS_OP_T; }
  bool turns_b() const { return description.turn_b == CUBLAS_OP_T; }
  std::size_t depth() const { return turns_a() ? layouts[0].rows : layouts[0].cols; }

  bool is_valid() const {
    const auto& [a, b, c, d] = layouts;
    return (turns_a() ? a.cols : a.rows) == d.rows && (turns_b() ? b.rows : b.cols) == d.cols &&
           (turns_b() ? b.cols : b.rows) == depth() && c == d && a.type == b.type &&
           (d.type == a.type || d.type == CUDA_R_32F);
  }

  void run(float alpha, const void* a, const void* b, float beta, const void* c, void* d) const {
    const std::vector<float> left = layouts[0].lines(a, !turns_a());
    const std::vector<float> right = layouts[1].lines(b, turns_b());
    const std::size_t k = depth();
    for (std::size_t col = 0; col < layouts[3].cols; ++col) {
      for (std::size_t row = 0; row < layouts[3].rows; ++row) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (std::size_t i = 0; i < k; ++i) sum += left[row * k + i] * right[col * k + i];
        // With a beta of 0, C is not read.
        layouts[3].set(d, row, col,
                       alpha * sum + (beta == 0 ? 0 : beta * layouts[2].get(c, row, col)));
      }
    }
  }
};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (const long status = setting("BLAS_START", 0)) return static_cast<cublasStatus_t>(status);
  return current_gpu() < 0 ? CUBLAS_STATUS_NOT_INITIALIZED : create(handle, 0);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy<int>(handle); }
std::size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "the stand-in refused it"; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmul, cublasComputeType_t sums,
                                        cudaDataType_t scales) {
  if (sums != CUBLAS_COMPUTE_32F || scales != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return create(matmul, Description{});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmul) {
  return destroy<Description>(matmul);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmul,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, std::size_t bytes) {
  if (name == CUBLASLT_MATMUL_DESC_TRANSA)
    return assign(as<Description>(matmul).turn_a, value, bytes);
  if (name == CUBLASLT_MATMUL_DESC_TRANSB)
    return assign(as<Description>(matmul).turn_b, value, bytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t cols,
                                          std::int64_t leading) {
  if (type != CUDA_R_32F && type != CUDA_R_16BF) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (rows == 0 || cols == 0 || std::cmp_less(leading, rows)) return CUBLAS_STATUS_INVALID_VALUE;
  return create(layout, Layout{type, rows, cols, static_cast<std::uint64_t>(leading)});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
  return create(wishes, Preference{});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return destroy<Preference>(wishes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, std::size_t bytes) {
  auto& own = as<Preference>(wishes);
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return assign(own.workspace, value, bytes);
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return assign(own.reductions, value, bytes);
  const unsigned matrix = name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  return matrix < own.alignments.size() ? assign(own.alignments[matrix], value, bytes)
                                        : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t matmul, cublasLtMatrixLayout_t a,
                                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                              cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  const Problem problem(matmul, a, b, c, d);
  const auto& own = as<Preference>(wishes);
  *found = 0;
  if (wanted < 1 || !problem.is_valid()) return CUBLAS_STATUS_INVALID_VALUE;
  require((own.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
          "no leave to round partial sums");
  // The real one may have no kernel for a poor alignment, so this one has none for some.
  if (own.alignments[0] < 4 && own.alignments[1] < 4) return CUBLAS_STATUS_NOT_SUPPORTED;
  results[0] = {};
  std::memcpy(&results[0].algo, &own, sizeof own);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t matmul,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              std::size_t workspace_bytes, cudaStream_t stream) {
  const Problem problem(matmul, a_layout, b_layout, c_layout, d_layout);
  const auto& promised = as<const Preference>(algorithm);
  const auto is_multiple = [](const void* address, std::size_t unit) {
    return reinterpret_cast<std::uintptr_t>(address) % unit == 0;
  };
  if (!problem.is_valid() || workspace_bytes < promised.workspace || !is_multiple(workspace, 256)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  require_on_device(workspace, workspace_bytes);
  const std::array<const void*, 4> matrices{a, b, c, d};
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    if (!is_multiple(matrices[i], promised.alignments[i])) return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  trace("launch", "cublasLtMatmul");
  enqueue(stream,
          [=, alpha = *static_cast<const float*>(alpha), beta = *static_cast<const float*>(beta)] {
            for (std::size_t i = 0; i < matrices.size(); ++i)
              require_on_device(matrices[i], problem.layouts[i].bytes());
            problem.run(alpha, a, b, beta, c, d);
            return true;
          });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
