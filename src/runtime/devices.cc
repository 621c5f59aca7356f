#include "runtime/devices.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/self_test/self_test.h"
#include "base/json.h"
#include "base/thread_pool.h"
#include "base/units.h"
#include "platform/error.h"
#include "platform/machine.h"
#include "weights/held_weight.h"

namespace graft {

int thread_count(const RuntimeOptions& options) {
  constexpr int kMaxThreads = 1024;
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail_input("@threads must be from 1 to {}", kMaxThreads);
  }
  return options.threads > 0 ? options.threads : usable_cores();
}

bool insists_on_gpu(const RuntimeOptions& options) {
  if (options.precision == Precision::FP8 && options.device == Device::Cpu)
    fail_input("@precision=fp8 is for a GPU; the CPU has @precision=int8");
  if (options.precision == Precision::Int8 && options.device == Device::Cuda)
    fail_input("@precision=int8 is for the CPU; with @device=cuda leave it out");
  return options.device == Device::Cuda || options.precision == Precision::FP8;
}

std::optional<Gpu> choose_gpu(const RuntimeOptions& options, Index resident, Reporter& reporter,
                              int place) {
  const bool fp8 = options.precision == Precision::FP8;
  const bool insists = insists_on_gpu(options);
  if (!insists &&
      (options.device == Device::Cpu || options.precision == Precision::Int8 || !may_have_gpu()))
    return std::nullopt;
  try {
    const std::vector<Gpu> gpus = find_gpus();
    // A launcher may show each rank only its own.
    const Gpu& gpu = gpus[place % gpus.size()];
    if (fp8 && !gpu.has_hopper_kernels) {
      fail_input("the {} is sm_{}, and does not run Hopper's kernels", gpu.name, gpu.architecture);
    }
    // The libraries, activations and the KV cache need room too.
    constexpr Index kLibraryBytes = 64 << 20;
    if (const Index free = free_memory_of(gpu);
        !insists && resident + kLibraryBytes > free - free / 5) {
      fail_input("{} of weights leave too little of the {} that is free on the {}; see @quantize",
                 format_bytes(resident), format_bytes(free), gpu.name);
    }
    // Only trying shows that the kernels load and cuBLASLt starts.
    make_cuda_backend(DType::BF16, gpu);
    return gpu;
  } catch (const Error& error) {
    if (insists && dynamic_cast<const InputError*>(&error) == nullptr) throw;
    if (fp8)
      fail_input("@precision=fp8 needs an H100 or H200: {}. Or use @precision=bf16", error.what());
    if (insists) fail_input("{}. Or use @device=cpu", error.what());
    reporter.notice(fmt::format("Using the CPU: {}", error.what()));
    return std::nullopt;
  }
}

std::unique_ptr<Backend> make_backend(const RuntimeOptions& options, Purpose purpose,
                                      const std::optional<Gpu>& gpu) {
  if (!gpu) return make_host_backend(options, purpose);
  std::unique_ptr<Backend> backend =
      make_cuda_backend(options.precision == Precision::F32 ? DType::F32 : DType::BF16, *gpu);
  require_sound(*backend);
  return backend;
}

std::unique_ptr<Backend> make_host_backend(const RuntimeOptions& options, Purpose purpose) {
  const Isa isa = best_isa();
  const bool fastest = options.precision == Precision::Auto || options.precision == Precision::Int8;
  const bool bf16 = options.precision == Precision::BF16 || (fastest && multiplies_bf16(isa));
  const bool int8 = fastest && purpose == Purpose::Inference;
  return make_cpu_backend(bf16 ? DType::BF16 : DType::F32, isa, thread_count(options),
                          int8 ? QuantizedDots::Int8 : QuantizedDots::Float);
}

ModelWeights prepare_model(const ModelWeights& model, const RuntimeOptions& options,
                           Reporter& reporter) {
  ModelWeights result =
      options.recompute == Recompute::AsConverted ? model.as_converted(reporter) : model;
  const std::optional<DType> type = quantized_type(options.quantize);
  if (!type) return result;
  ThreadPool pool(thread_count(options));
  return result.quantized(*type, pool, reporter);
}

}  // namespace graft
