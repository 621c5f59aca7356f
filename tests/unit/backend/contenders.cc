#include "backend/contenders.h"

#include <cstdlib>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu.h"
#ifdef GRAFT_HAS_CUDA
#include "backend/cuda/driver.h"
#endif

namespace graft::testing {
namespace {

std::vector<Contender> make_contenders(DType compute) {
  if (tests_gpu()) {
    const std::shared_ptr<Backend> gpu = make_cuda_backend(compute, find_gpus().front());
    return {{gpu, gpu}};
  }
  std::vector<Contender> all;
  for (const Isa isa : supported_isas()) {
    // Some operations are cut in another way when threads outnumber their tasks.
    const int threads = isa == supported_isas().back() ? 16 : 3;
    all.push_back({make_cpu_backend(compute, isa, 1), make_cpu_backend(compute, isa, threads)});
  }
  return all;
}

}  // namespace

bool tests_gpu() {
  const char* device = std::getenv("GRAFT_TEST_DEVICE");
  return device != nullptr && std::string_view(device) == "cuda";
}

const std::vector<Contender>& contenders(DType compute) {
  // Never freed, since the driver may be gone before they are.
  static const auto* const kAll =
      new std::array{make_contenders(DType::F32), make_contenders(DType::BF16)};
  return kAll->at(compute == DType::F32 ? 0 : 1);
}

Buffer open_to_contenders([[maybe_unused]] std::span<std::byte> pages) {
  if (!tests_gpu()) return {};
  // They give this thread its context.
  contenders(DType::F32);
#ifdef GRAFT_HAS_CUDA
#define GRAFT_MAPPING_FUNCTIONS(X) X(cuMemHostRegister) X(cuMemHostUnregister)
  static const auto kMapping = [] {
    const SharedLibrary library({kGpuDriver}, "no driver");
    struct {
      GRAFT_MAPPING_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
    } functions;
    GRAFT_MAPPING_FUNCTIONS(GRAFT_BIND_FUNCTION)
    return functions;
  }();
  cuda::check(kMapping.cuMemHostRegister(pages.data(), pages.size(), CU_MEMHOSTREGISTER_DEVICEMAP),
              "map memory");
  return {pages.data(), [](std::byte* start) { kMapping.cuMemHostUnregister(start); }};
#else
  return {};
#endif
}

}  // namespace graft::testing
