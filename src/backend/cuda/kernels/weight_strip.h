#pragma once

// A warp's weights, on their way to the tensor cores. The stored bytes are copied to shared memory
// as they are, and each lane decodes 32 neighbours at a time, which have their scales in common.
// The values are those of decoding.h, rounded to bf16.

#include "backend/cuda/kernels/decoding.h"

/// For code that is too long to be inlined unasked, and refers to what must stay in registers.
#define GRAFT_INLINE __attribute__((always_inline))

namespace graft::cuda {

/// A lane's part of a step of the sum, as pairs of bf16.
inline constexpr int kPiece = SkinnyWork::kStep / 4;
using Piece = std::array<std::uint32_t, kPiece / 2>;

/// Where this lane's piece of a step begins.
__device__ inline int first_of_piece(int step) {
  return step * SkinnyWork::kStep + static_cast<int>(threadIdx.x % 4) * kPiece;
}

namespace pieces {

template <int Count>
using Words = std::array<std::uint32_t, Count>;
/// A byte for each value.
using Ranks = Words<kPiece / 4>;
inline constexpr std::uint32_t kEachByte = 0x01010101;

template <int Count, class Word>
__device__ inline Words<Count> make_words(const Word& word) {
  Words<Count> words;
#pragma unroll
  for (int i = 0; i < Count; ++i) words[i] = word(i);
  return words;
}

/// Unless they are aligned to 16 bytes, it may read one word more.
template <int Count, bool Aligned = true>
__device__ inline Words<Count> words_at(const void* address) {
  if constexpr (Aligned) {
    Words<Count> words;
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const uint4 line = static_cast<const uint4*>(address)[i / 4];
      words[i] = line.x;
      words[i + 1] = line.y;
      words[i + 2] = line.z;
      words[i + 3] = line.w;
    }
    return words;
  } else {
    const auto lead = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(address) % 4);
    const auto* first =
        reinterpret_cast<const std::uint32_t*>(static_cast<const std::byte*>(address) - lead);
    return make_words<Count>(
        [&](int i) { return __byte_perm(first[i], first[i + 1], 0x3210 + 0x1111 * lead); });
  }
}

template <class Value>
__device__ inline Piece make_piece(const Value& value) {
  return make_words<kPiece / 2>([&](int i) { return pack_bf16(value(2 * i), value(2 * i + 1)); });
}

/// Fields `first` to `first + 31`, four at a time.
template <bool Aligned, int Count, int Bits, int Length>
__device__ inline Ranks ranks_of(const blocks::Fields<Count, Bits, Length>& fields, int first) {
  constexpr std::uint32_t kMask = ((1 << Bits) - 1) * kEachByte;
  const std::uint8_t* bytes = fields.bytes.data() + fields.byte_of(first);
  if constexpr (Length == 1) {
    // The product moves bit i to byte i.
    const std::uint32_t bits = words_at<1, false>(bytes)[0];
    return make_words<8>([&](int i) { return (bits >> 4 * i & 15) * 0x204081 & kMask; });
  } else if constexpr (Length == kPiece / 2) {
    const Words<4> words = words_at<4, Aligned>(bytes);
    return make_words<8>([&](int i) { return words[i % 4] >> i / 4 * Bits & kMask; });
  } else {
    const Ranks words = words_at<8, Aligned>(bytes);
    return make_words<8>([&](int i) { return words[i] >> fields.shift_of(first) & kMask; });
  }
}

/// The values of a type's 16 ranks. In shared memory, so few have no bank conflicts.
__device__ inline float* levels() {
  __shared__ float values[16];
  return values;
}

/// `ranks` have a byte each.
__device__ inline float level_of(std::uint32_t ranks, int byte) {
  const std::uint32_t offset = __byte_perm(ranks * 4, 0, 0x4440 + byte);
  return *reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(levels()) + offset);
}

template <class Block>
__device__ inline Piece of_blocks(const std::byte* stage, unsigned index) {
  constexpr bool kAligned = sizeof(Block) % sizeof(uint4) == 0;
  constexpr unsigned kPieces = Block::kValues / kPiece;
  const Block& block = reinterpret_cast<const Block*>(stage)[index / kPieces];
  const auto first = static_cast<int>(index % kPieces * kPiece);
  Ranks ranks;
  if constexpr (Block::kType == DType::Q8_0) {
    const Ranks codes = words_at<8, kAligned>(block.codes.data());
    ranks = make_words<8>([&](int i) { return codes[i] ^ 0x80 * kEachByte; });
  } else {
    ranks = ranks_of<kAligned>(block.low, first);
  }
  if constexpr (blocks::HasHighBits<Block>) {
    const Ranks high = ranks_of<kAligned>(block.high, first);
    ranks = make_words<8>([&](int i) { return ranks[i] | high[i] << decltype(block.low)::kBits; });
  }
  std::array<float, kPiece / Block::kGroup> scales;
  [[maybe_unused]] std::array<float, kPiece / Block::kGroup> shifts;
#pragma unroll
  for (int i = 0; i < kPiece / Block::kGroup; ++i) {
    scales[i] = block.scale(first / Block::kGroup + i);
    if constexpr (Block::kShifted) shifts[i] = block.shift(first / Block::kGroup + i);
  }
  return make_piece([&](int i) {
    const float scale = scales[i / Block::kGroup];
    if constexpr (blocks::HasLevels<Block>) {
      return scale * level_of(ranks[i / 4], i % 4);
    } else {
      // In the last byte of 2^23 a rank is a float, with no conversion, which would be slow.
      const float biased =
          std::bit_cast<float>(__byte_perm(ranks[i / 4], 0x4b000000, 0x7440 + i % 4));
      const float code = biased - (0x1p23F - Block::kMinCode);
      // The product is exact, so fusing changes nothing.
      if constexpr (Block::kShifted) return fmaf(scale, code, shifts[i / Block::kGroup]);
      return scale * code;
    }
  });
}

__device__ inline Piece of_nibbles(const std::byte* first, bool high_first, float scale) {
  const Words<4> words = words_at<4>(first);
  return make_piece([&](int i) {
    const int shift = (i % 2 == 0) == high_first ? 4 : 0;
    return scale * level_of(words[i / 8] >> shift & 15 * kEachByte, i / 2 % 4);
  });
}

/// One NaN makes all NaN, as it would the sum.
__device__ inline Piece of_e4m3(const std::byte* first, float scale) {
  const Ranks codes = words_at<8>(first);
  std::uint32_t carries = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) carries |= (codes[i] & 0x7f * kEachByte) + kEachByte;
  if ((carries & 0x80 * kEachByte) != 0) scale = NAN;
  return make_piece([&](int i) {
    // With its bits in a float's places, only the exponent's bias differs.
    const auto top = static_cast<std::int32_t>(codes[i / 4] << (24 - i % 4 * 8));
    return scale *
           (std::bit_cast<float>(static_cast<std::uint32_t>(top >> 4) & 0x87f00000) * 0x1p120F);
  });
}

}  // namespace pieces

/// Stands for a type that is not one of GGUF's blocks.
template <DType Type>
struct Codes {
  static constexpr DType kType = Type;
};

/// Of a lane's two columns.
using PiecePair = std::array<Piece, 2>;

/// kWarpColumns columns of a right factor. Lane 4 g + t has columns g and g + 8, and piece t of
/// each step. Columns past the end repeat the last. skinny_gemms.cc has what the layout must be.
template <class Format>
class WeightStrip {
 public:
  static constexpr DType kType = Format::kType;
  static constexpr BlockSize kBlock = block_size(kType);
  static constexpr WeightStage kStage = WeightStage::of(kType);
  static constexpr int kStageSteps = kStage.values / SkinnyWork::kStep;

  /// `memory` has warp_bytes() for each warp.
  __device__ WeightStrip(const Matrix& b, Index first_col, std::byte* memory)
      : scales_(b.scales),
        length_(static_cast<int>(b.rows)),
        memory_(memory + (warp() * 2 * SkinnyWork::kWarpColumns + lane() / 4) * kStage.stride) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      positions_[i] = b.position(0, imin(first_col + lane() / 4 + 8 * i, b.cols - 1));
      columns_[i] = b.data + bytes_of(positions_[i]);
    }
  }

  __device__ int steps() const { return (length_ + SkinnyWork::kStep - 1) / SkinnyWork::kStep; }
  __device__ int stages() const { return (length_ + kStage.values - 1) / kStage.values; }

  /// Whether this lane's piece of a step, in one of the stages, lies within the sum.
  __device__ bool has_piece(int step) const {
    return kBlock.values == kStage.values || first_of_piece(step) < length_;
  }

  /// Starts to copy a stage to slot 0 or 1.
  __device__ void fetch(int stage, int slot) const {
    const int rest = static_cast<int>(bytes_of(length_)) - stage * kStage.bytes;
    const int bytes = kBlock.values < kStage.values && rest < kStage.bytes ? rest : kStage.bytes;
    const auto own = (thread_anew() & 3) * kLine;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int lead = lead_of(i, stage);
      const std::byte* from = columns_[i] + (stage * kStage.bytes - lead + own);
#pragma unroll
      for (int at = 0; at < kStage.bytes + (kIsAligned ? 0 : kLine - 1); at += 4 * kLine) {
        if (own + at < lead + bytes) start_copy(slot_of(i, slot) + own + at, from + at, true);
      }
    }
  }

  /// The whole block calls it once, before `decode`, and best after the first fetch.
  __device__ void prepare() {
    if constexpr (!is_self_contained(kType)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Stretches first(*scales_, positions_[i], 1);
        first.next();
        first_tiles_[i] = static_cast<int>(first.tile());
      }
      const Index width = scales_->tile_cols;
      tile_shift_ = width >= length_ ? 31 : __popc(static_cast<unsigned>(width) - 1);
    }
    if constexpr (kHasNibbles || blocks::HasLevels<Format>) {
      if (thread() < 16) pieces::levels()[thread()] = level(thread());
      __syncthreads();
    }
  }

  /// Those that lie apart. Asked for before `decode`, they arrive together with the weights.
  __device__ std::array<float, 2> scales(int step) const {
    if (is_self_contained(kType) || !has_piece(step)) return {};
    const int tile = first_of_piece(step) >> tile_shift_;
    return {decoding::scale_of(*scales_, first_tiles_[0] + tile),
            decoding::scale_of(*scales_, first_tiles_[1] + tile)};
  }

  /// Step `part` of a stage. Past the end of the sum it repeats weights, for zeros to multiply.
  __device__ PiecePair decode(int stage, int part, int slot,
                              const std::array<float, 2>& scales) const {
    const unsigned index = has_piece(stage * kStageSteps + part)
                               ? static_cast<unsigned>(first_of_piece(part)) / kPiece
                               : 0;
    return {piece(slot_of(0, slot) + lead_of(0, stage), index, scales[0]),
            piece(slot_of(1, slot) + lead_of(1, stage), index, scales[1])};
  }

 private:
  static constexpr int kLine = sizeof(uint4);
  static constexpr bool kHasNibbles = kType == DType::NF4 || kType == DType::FP4;
  static constexpr bool kIsAligned = kBlock.values < kPiece || kBlock.bytes % kLine == 0;

  static __device__ Piece piece(const std::byte* stage, unsigned index,
                                [[maybe_unused]] float scale) {
    if constexpr (kType == DType::BF16) {
      return pieces::words_at<kPiece / 2>(stage + index * kPiece * 2);
    } else if constexpr (kType == DType::FP8) {
      return pieces::of_e4m3(stage + index * kPiece, scale);
    } else if constexpr (kHasNibbles) {
      return pieces::of_nibbles(stage + index * kPiece / 2, kType == DType::NF4, scale);
    } else {
      return pieces::of_blocks<Format>(stage, index);
    }
  }

  static __device__ float level(int rank) {
    if (kType == DType::NF4) return decoding::kNf4Values[rank];
    if (kType == DType::FP4) return decoding::kFp4Values[rank];
    return (kType == DType::MXFP4 ? decoding::kFp4Codes : decoding::kIq4Codes)[rank];
  }

  static __device__ std::uint64_t bytes_of(std::uint64_t values) {
    return values / kBlock.values * kBlock.bytes;
  }

  /// How far into a line a stage of column `i` begins.
  __device__ int lead_of(int i, int stage) const {
    const auto address = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(columns_[i]));
    return kIsAligned ? 0 : static_cast<int>((address + stage * kStage.bytes) % kLine);
  }

  __device__ std::byte* slot_of(int i, int slot) const {
    return memory_ + (slot * SkinnyWork::kWarpColumns + 8 * i) * kStage.stride;
  }

  const Scales* scales_;
  int length_;
  std::byte* memory_;
  std::array<Index, 2> positions_{};
  std::array<const std::byte*, 2> columns_{};
  std::array<int, 2> first_tiles_{};
  int tile_shift_ = 0;
};

/// The warps of a block take a strip's stages in turn. Each calls `read(step)` before it waits for
/// that step's weights, and then `use(step, what that gave, the weights)`.
template <class Strip, class Read, class Use>
GRAFT_INLINE __device__ inline void share_steps(Strip& strip, const Read& read, const Use& use) {
  const int warps = team_size() / kWarp;
  if (warp() < strip.stages()) strip.fetch(warp(), 0);
  strip.prepare();
  for (int stage = warp(), slot = 0; stage < strip.stages(); stage += warps, slot = 1 - slot) {
    // Unrolled, the steps of a long block share the reading of its scales.
#pragma unroll(Strip::kBlock.values > kPiece ? 2 : 1)
    for (int part = 0; part < Strip::kStageSteps; ++part) {
      const int step = stage * Strip::kStageSteps + part;
      const auto early = read(step);
      const std::array scales = strip.scales(step);
      if (part == 0) {
        finish_copies();
        __syncwarp();
        if (stage + warps < strip.stages()) strip.fetch(stage + warps, 1 - slot);
      }
      use(step, early, strip.decode(stage, part, slot, scales));
    }
  }
}

/// Calls `body(a WeightStrip of b's type)`, so that each type has a loop of its own.
template <class Body>
GRAFT_INLINE __device__ inline void with_strip(const Matrix& b, Index first_col, std::byte* memory,
                                               const Body& body) {
  switch (b.type) {
    case DType::BF16:
      return body(WeightStrip<Codes<DType::BF16>>(b, first_col, memory));
    case DType::FP8:
      return body(WeightStrip<Codes<DType::FP8>>(b, first_col, memory));
    case DType::NF4:
      return body(WeightStrip<Codes<DType::NF4>>(b, first_col, memory));
    case DType::FP4:
      return body(WeightStrip<Codes<DType::FP4>>(b, first_col, memory));
    default:
      return blocks::visit_layout(
          b.type, [&]<class Block>(blocks::Tag<Block> /*tag*/)
                      GRAFT_INLINE { body(WeightStrip<Block>(b, first_col, memory)); });
  }
}

/// sums += 16 columns by 8 rows, over run `part` of each lane's piece. The instruction takes the
/// steps of the sum in any order, as long as both factors have the same.
__device__ inline void multiply_run(Sums& sums, const PiecePair& weights, int part,
                                    const uint4& x) {
  const auto& [low, high] = weights;
  const int i = 4 * part;
  multiply_add(sums, {low[i], high[i], low[i + 1], high[i + 1]}, x.x, x.y);
  multiply_add(sums, {low[i + 2], high[i + 2], low[i + 3], high[i + 3]}, x.z, x.w);
}

}  // namespace graft::cuda
