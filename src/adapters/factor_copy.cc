#include "adapters/factor_copy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "adapters/factor_copy.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace graft::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Eight values, since B's runs are as short as the rank.
using Words = hn::CappedTag<std::int32_t, 8>;

std::int32_t word_at(const std::byte* bytes, Index index) {
  std::int32_t word = 0;
  std::memcpy(&word, bytes + index * sizeof word, sizeof word);
  return word;
}

// A file's values may have any alignment.
hn::Vec<Words> words_at(const std::byte* bytes, Index index) {
  const auto* first = reinterpret_cast<const std::uint8_t*>(bytes) + index * sizeof(std::int32_t);
  return hn::BitCast(Words(), hn::LoadU(hn::Repartition<std::uint8_t, Words>(), first));
}

// As integers, magnitudes keep their order, and what is not a number lies above infinity.
std::int32_t largest_bits(const std::byte* values, Index count) {
  constexpr std::int32_t kMagnitude = 0x7fffffff;
  const Words words;
  const Index lanes = hn::Lanes(words);
  auto largest = hn::Zero(words);
  Index i = 0;
  for (; i + lanes <= count; i += lanes) {
    largest = hn::Max(largest, hn::And(words_at(values, i), hn::Set(words, kMagnitude)));
  }
  std::int32_t result = hn::GetLane(hn::MaxOfLanes(words, largest));
  for (; i < count; ++i) result = std::max(result, word_at(values, i) & kMagnitude);
  return result;
}

void narrow_runs(const std::byte* from, Index runs, Index run, std::uint16_t* to, Index stride) {
  const Words words;
  const hn::RebindToUnsigned<Words> bits;
  const hn::Rebind<std::uint16_t, Words> halves;
  const Index lanes = hn::Lanes(words);
  for (; runs > 0; --runs, from += run * sizeof(float), to += stride) {
    Index i = 0;
    for (; i + lanes <= run; i += lanes) {
      const auto value = hn::BitCast(bits, words_at(from, i));
      const auto odd = hn::And(hn::ShiftRight<16>(value), hn::Set(bits, 1));
      const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(value, odd), hn::Set(bits, 0x7fff)));
      hn::StoreU(hn::DemoteTo(halves, hn::BitCast(words, rounded)), halves, to + i);
    }
    for (; i < run; ++i) to[i] = f32_to_bf16(std::bit_cast<float>(word_at(from, i)));
  }
}

}  // namespace graft::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft {
namespace {

HWY_EXPORT(largest_bits);
HWY_EXPORT(narrow_runs);

// They stay in the first cache between one use and the next.
constexpr Index kBlockValues = 4096;
using Block = std::array<float, kBlockValues>;

Index count_of(const FactorPart& part) {
  return std::ssize(part.bytes) / float_bytes(part.type, 1);
}

const std::byte* in_f32(const FactorPart& part, Index skipped, Index count, Block& block) {
  const std::byte* stored = part.bytes.data() + float_bytes(part.type, skipped);
  if (part.type == DType::F32) return stored;
  decode_values(part.type, stored, std::span(block).first(count));
  return reinterpret_cast<const std::byte*>(block.data());
}

void put_runs(const std::byte* from, Index runs, const StridedRuns& to) {
  if (to.type == DType::BF16) {
    return HWY_DYNAMIC_DISPATCH(narrow_runs)(from, runs, to.run,
                                             reinterpret_cast<std::uint16_t*>(to.first), to.stride);
  }
  for (Index i = 0; i < runs; ++i) {
    std::memcpy(to.first + i * to.stride * sizeof(float), from + i * to.run * sizeof(float),
                to.run * sizeof(float));
  }
}

}  // namespace

float largest_magnitude(const FactorPart& part) {
  const Index values = count_of(part);
  std::int32_t largest = 0;
  Block block;
  for (Index done = 0; done < values; done += kBlockValues) {
    const Index count = std::min(kBlockValues, values - done);
    largest = std::max(largest,
                       HWY_DYNAMIC_DISPATCH(largest_bits)(in_f32(part, done, count, block), count));
  }
  return std::bit_cast<float>(largest);
}

void copy_to_runs(const FactorPart& part, const StridedRuns& to) {
  const Index values = count_of(part);
  Block block;
  for (Index done = 0; done < values;) {
    const Index run = (part.first + done) / to.run;
    const Index within = (part.first + done) % to.run;
    const Index room = std::min(kBlockValues, values - done);
    // As many whole runs as a block holds, or else a piece of one.
    const Index length = std::min(to.run - within, room);
    const Index runs = length == to.run ? room / length : 1;
    put_runs(
        in_f32(part, done, runs * length, block), runs,
        {to.first + float_bytes(to.type, run * to.stride + within), to.type, length, to.stride});
    done += runs * length;
  }
}

}  // namespace graft
#endif
