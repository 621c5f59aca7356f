#include "api/runtime.h"

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/machine.h"

namespace graft {

int thread_count(const RuntimeOptions& options) {
  constexpr int kMaxThreads = 1024;
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail_input("--threads must be from 1 to {}", kMaxThreads);
  }
  return options.threads > 0 ? options.threads : usable_cores();
}

std::unique_ptr<Backend> make_backend(const RuntimeOptions& options) {
  if (options.device == Device::Cuda) {
    fail_input("this build of graft has no CUDA backend; use --device cpu");
  }
  const Isa isa = best_isa();
  const bool bf16 = options.precision == Precision::BF16 ||
                    (options.precision == Precision::Auto && isa == Isa::Avx512Bf16);
  return make_cpu_backend(bf16 ? DType::BF16 : DType::F32, isa, thread_count(options));
}

}  // namespace graft
