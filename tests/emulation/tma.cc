// Hopper's mbarriers and its tensor memory accelerator, as NVIDIA's manuals define them. A box
// lands only when a thread waits at its barrier, and leaves only when its thread waits for that.

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <cstring>
#include <map>

#include "emulation/blocks.h"
#include "emulation/device.h"
// After the builtins.
#include "backend/cuda/kernels/hopper.h"

namespace graft::cuda {
namespace {

using emulation::require;

struct Phase {
  int threads = 0;
  int missing = 0;
  int bytes = 0;
  int parity = 0;
  std::vector<std::function<void()>> on_their_way;

  void count(int arrivals, int more_bytes) {
    missing -= arrivals;
    bytes += more_bytes;
    require(missing >= 0, "no more arrivals than a barrier has threads");
    if (missing > 0 || bytes != 0) return;
    missing = threads;
    parity = 1 - parity;
  }
};

std::map<const void*, Phase>& phases() {
  static auto* const kAll = new std::map<const void*, Phase>;
  return *kAll;
}

Phase& phase_of(const void* barrier) { return phases().at(barrier); }

/// What the stand-in keeps in a CUtensorMap.
struct Mapped {
  std::byte* data;
  std::size_t line_bytes;
  std::size_t lines;
  std::size_t stride;
  std::size_t element_bytes;
  std::size_t box_lines;

  static Mapped of(const TensorMap& map) {
    Mapped mapped{};
    std::memcpy(&mapped, &map, sizeof mapped);
    emulation::require_on_device(mapped.data,
                                 (mapped.lines - 1) * mapped.stride + mapped.line_bytes);
    return mapped;
  }

  std::size_t box_bytes() const { return box_lines * kLineBytes; }

  /// Calls `body(its offset in the box, the matrix's bytes)` for each run of 16 bytes.
  template <class Body>
  void for_runs(int line, int first, const Body& body) const {
    for (std::size_t place = 0; place < box_bytes(); place += 16) {
      const std::size_t row = line + place / kLineBytes;
      const std::size_t col = first * element_bytes + place % kLineBytes;
      if (row >= lines || col >= line_bytes) continue;
      body(place ^ (place >> 3 & 0x70),
           std::span(data + row * stride + col, std::min<std::size_t>(16, line_bytes - col)));
    }
  }
};

void require_box(const void* box, const Mapped& mapped) {
  const std::size_t offset = static_cast<const std::byte*>(box) - shared_memory();
  require(offset % (8 * kLineBytes) == 0 &&
              offset + mapped.box_bytes() <= emulation::block_memory().size(),
          "a box in shared memory, where the swizzle starts");
}

void start_load(std::byte* to, const Mapped& mapped, int line, int first, Phase& phase) {
  std::memset(to, 0xff, mapped.box_bytes());
  phase.on_their_way.emplace_back([=, &phase] {
    std::memset(to, 0, mapped.box_bytes());
    mapped.for_runs(line, first, [&](std::size_t place, std::span<std::byte> run) {
      std::memcpy(to + place, run.data(), run.size());
    });
    phase.count(0, -static_cast<int>(mapped.box_bytes()));
  });
}

}  // namespace

void make_barrier(Barrier* barrier, int threads) { phases()[barrier] = {threads, threads}; }
void arrive(Barrier* barrier) { phase_of(barrier).count(1, 0); }
void arrive_expecting(Barrier* barrier, int bytes) { phase_of(barrier).count(1, bytes); }

void arrive_in_block(Barrier* barrier, int block) {
  phase_of(emulation::in_block(barrier, block)).count(1, 0);
}

void arrive_after_copies(Barrier* barrier) {
  Phase& phase = phase_of(barrier);
  phase.on_their_way.emplace_back([&phase, own = emulation::Unfinished{std::exchange(
                                               emulation::unfinished().copies, {})}]() mutable {
    own.land_copies();
    phase.count(1, 0);
  });
}

void wait_for_phase(Barrier* barrier, int parity) {
  Phase& phase = phase_of(barrier);
  emulation::wait_until([&] {
    if (phase.parity != parity) return true;
    for (const auto& land : std::exchange(phase.on_their_way, {})) land();
    return phase.parity != parity;
  });
}

void sync_cluster() { emulation::meet_cluster(); }
void fence_for_async() {}
void acquire_map(const TensorMap& /*map*/) {}

void load_box(void* to, const TensorMap& map, int line, int first, Barrier* barrier) {
  const Mapped mapped = Mapped::of(map);
  require_box(to, mapped);
  start_load(static_cast<std::byte*>(to), mapped, line, first, phase_of(barrier));
}

void load_box_for_pair(void* to, const TensorMap& map, int line, int first, Barrier* barrier) {
  const Mapped mapped = Mapped::of(map);
  require_box(to, mapped);
  for (const int block : {0, 1}) {
    start_load(emulation::in_block(to, block), mapped, line, first,
               phase_of(emulation::in_block(barrier, block)));
  }
}

void store_box(const void* from, const TensorMap& map, int line, int first, bool adds) {
  const Mapped mapped = Mapped::of(map);
  require_box(from, mapped);
  require(mapped.line_bytes % 16 == 0 && (!adds || mapped.element_bytes == sizeof(float)),
          "whole runs to be stored, and sums in f32");
  emulation::unfinished().stores.emplace_back([=] {
    mapped.for_runs(line, first, [&](std::size_t place, std::span<std::byte> run) {
      std::array<float, 4> values{};
      std::memcpy(values.data(), static_cast<const std::byte*>(from) + place, sizeof values);
      for (int i = 0; i < 4 && adds; ++i)
        values[i] += reinterpret_cast<const float*>(run.data())[i];
      std::memcpy(run.data(), values.data(), sizeof values);
    });
  });
}

template <int Left>
void finish_stores() {
  auto& stores = emulation::unfinished().stores;
  for (; std::ssize(stores) > Left; stores.pop_front()) stores.front()();
}

template void finish_stores<0>();
template void finish_stores<1>();

}  // namespace graft::cuda

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill fill) {
  const std::size_t element = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4
                              : type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1
                                                                      : 2;
  const auto address = [](const void* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer);
  };
  if (rank != 2 || address(map) % 64 != 0 || (address(data) | strides[0]) % 16 != 0 ||
      sizes[0] == 0 || sizes[1] == 0 || strides[0] < sizes[0] * element ||
      box[0] * element != graft::cuda::kLineBytes || box[1] - 1 >= 256 ||
      steps[0] * steps[1] != 1 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const graft::cuda::Mapped mapped{
      static_cast<std::byte*>(data), sizes[0] * element, sizes[1], strides[0], element, box[1]};
  *map = {};
  std::memcpy(map, &mapped, sizeof mapped);
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
