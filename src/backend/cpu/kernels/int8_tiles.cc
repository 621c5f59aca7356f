#include "backend/cpu/kernels/int8_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/int8_tiles.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/instructions-inl.h"
#include "backend/cpu/kernels/pack-inl.h"
#include "backend/cpu/kernels/rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3

constexpr int kTileVectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr int kCodeWords = kInt8Step / kWordBytes;

// The instructions take one side as unsigned, so a weight is held as its code less the least one.
// Each sum starts at minus this times the activations' sum, which centres the weights on zero.
template <class Block>
constexpr int kCenter = Block::kShifted ? (Block::kMaxCode + 1) / 2 : -Block::kMinCode;

// The ways to sum the products of the four bytes in a word. Left to itself, GCC reorders integer
// sums until they no longer fit the registers.
struct ShortSums {
  // A sum may wrap around on its way, as long as it ends within 16 bits.
  template <class Block>
  static constexpr bool kTakes = kCenter<Block> * 127 * (Block::kGroup / 2) < 1 << 15;

  static std::int32_t start(CodeSums sums, int center) {
    const auto half = [center](int sum) { return static_cast<std::int16_t>(-center * sum); };
    return std::bit_cast<std::int32_t>(std::array{half(sums.front), half(sums.back)});
  }
  static HWY_INLINE Ints add(Ints sum, Ints weights, Ints codes) {
    Ints pairs;
    asm("vpmaddubsw %2, %1, %0" : "=v"(pairs.raw) : "v"(weights.raw), "v"(codes.raw));
    asm("vpaddw %1, %0, %0" : "+v"(sum.raw) : "v"(pairs.raw));
    return sum;
  }
  static HWY_INLINE Ints total(Ints sum) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sum.raw) : "v"(hn::Set(IntTag(), 0x10001).raw));
    return sum;
  }
};

struct VnniSums {
  template <class Block>
  static constexpr bool kTakes = true;

  static std::int32_t start(CodeSums sums, int center) { return -center * sums.total(); }
  static HWY_INLINE Ints add(Ints sum, Ints weights, Ints codes) {
    return add_byte_dots(sum, weights, codes);
  }
  static HWY_INLINE Ints total(Ints sum) { return sum; }
};

// One row's activations for one group of the weights.
template <int Group>
struct Rounded {
  std::int8_t codes[Group];
  std::int32_t start;
  float scale;
  float sum;
};

template <class Sums, int Group, int Center>
void round_strip(const Matrix& a, Index strip, const Int8Strips& to) {
  for (Index r = 0; r < kInt8StripRows; ++r) {
    // Rows that are missing repeat the last one.
    const Index row = std::min(strip * kInt8StripRows + r, a.rows - 1);
    for (Index at = 0; at < a.cols; at += kPiece) {
      auto* cell = reinterpret_cast<Rounded<Group>*>(to.cell(at / kInt8Step, strip));
      std::int8_t codes[kPiece];
      const float scale = round_piece(row_of(a, row, at), codes);
      for (Index first = 0; first < kPiece; first += Group) {
        Rounded<Group>& own = cell[(at % kInt8Step + first) / Group * kInt8StripRows + r];
        const CodeSums sums = sum_codes(codes + first, Group);
        std::memcpy(own.codes, codes + first, Group);
        own.start = Sums::start(sums, Center);
        own.scale = scale;
        own.sum = scale * static_cast<float>(sums.total());
      }
    }
  }
}

// Where a step's words lie in a column: the weights, then the groups' scales, then their shifts.
template <int Group, bool Shifted>
struct StepLayout {
  static constexpr int kGroup = Group;
  static constexpr bool kShifted = Shifted;
  static constexpr int kGroups = kInt8Step / Group;
  static constexpr int kScales = kCodeWords;
  static constexpr int kShifts = kScales + kGroups;
  static constexpr int kWords = round_up(kShifts + (Shifted ? kGroups : 0), kLanes);
};

template <class Block>
using LayoutOf = StepLayout<Block::kGroup, Block::kShifted>;

template <class Block>
HWY_INLINE void unpack_block(const Block& block, Index index, float* column) {
  using Layout = LayoutOf<Block>;
  auto* bytes = reinterpret_cast<std::uint8_t*>(column) + index * Block::kValues;
  unrolled<Block::kValues, kByteLanes>([&](auto at) GRAFT_LAMBDA {
    if constexpr (kCountsRanks<Block>) {
      hn::StoreU(load_ranks<at>(block), ByteTag(), bytes + at);
    } else {
      const Codes raised = load_codes<at>(block) - hn::Set(CodeTag(), Block::kMinCode);
      hn::StoreU(hn::BitCast(ByteTag(), raised), ByteTag(), bytes + at);
    }
  });
  const Factors<Block> factors(block);
  using GroupTag = hn::CappedTag<float, std::min(Block::kGroups, kNarrowLanes)>;
  unrolled<Block::kGroups, kNarrowLanes>([&](int at) GRAFT_LAMBDA {
    float* to = column + index * Block::kGroups + at;
    const auto scales = hn::LoadU(GroupTag(), factors.scales + at);
    hn::StoreU(scales, GroupTag(), to + Layout::kScales);
    if constexpr (Block::kShifted) {
      const auto shifts = hn::LoadU(GroupTag(), factors.shifts + at);
      hn::StoreU(hn::MulAdd(scales, hn::Set(GroupTag(), kCenter<Block>), shifts), GroupTag(),
                 to + Layout::kShifts);
    }
  });
}

// Turns one vector's worth of columns, each of `words`, into their part of a panel.
HWY_NOINLINE void turn_columns(const float* columns, Index words, float* panel) {
  for (Index word = 0; word < words; word += kLanes) {
    Floats square[kLanes];
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) square[i] = load(f32_row(columns), i * words + word);
    transpose(square);
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i)
      store(square[i], f32_row(panel), (word + i) * kInt8PanelCols);
  }
}

// Asks for the next panel's weights a few lines at a time, in the order of their addresses.
struct Fetcher {
  const std::byte* start;
  Index at;
  Index bytes_each_time;

  HWY_INLINE void advance() {
    for (const Index end = at + bytes_each_time; at < end; at += kLineBytes) prefetch(start, at);
  }
};

// The micro-kernel: one group of one strip. The integer sums take the registers, and the float
// sums stay in the first cache, whose ports are otherwise idle.
template <class Sums, class Layout>
HWY_INLINE void add_group(const Rounded<Layout::kGroup>* a, const float* panel, Index group,
                          float* sums) {
  constexpr int kGroupWords = Layout::kGroup / kWordBytes;
  const auto weights_at = [panel](Index word, int v) GRAFT_LAMBDA {
    return load(f32_row(panel), word * kInt8PanelCols + v * kLanes);
  };
  const auto each_vector = [](const auto& body) GRAFT_LAMBDA { unrolled<kTileVectors, 1>(body); };
  const auto each_row = [](const auto& body) GRAFT_LAMBDA { unrolled<kInt8StripRows, 1>(body); };

  Ints dots[kInt8StripRows][kTileVectors];
  each_row([&](int r) GRAFT_LAMBDA {
    each_vector([&](int v) GRAFT_LAMBDA { dots[r][v] = hn::Set(IntTag(), a[r].start); });
  });
#pragma GCC unroll 1
  for (int word = 0; word < kGroupWords; ++word) {
    Ints weights[kTileVectors];
    each_vector([&](int v) GRAFT_LAMBDA {
      weights[v] = hn::BitCast(IntTag(), weights_at(group * kGroupWords + word, v));
    });
    each_row([&](int r) GRAFT_LAMBDA {
      std::int32_t four = 0;
      std::memcpy(&four, a[r].codes + word * kWordBytes, kWordBytes);
      const Ints codes = hn::Set(IntTag(), four);
      each_vector([&](int v)
                      GRAFT_LAMBDA { dots[r][v] = Sums::add(dots[r][v], weights[v], codes); });
    });
  }
  each_row([&](int r) GRAFT_LAMBDA {
    const Row row = f32_row(sums + r * kInt8PanelCols);
    const Floats scale = splat(a[r].scale);
    const Floats total = splat(a[r].sum);
    each_vector([&](int v) GRAFT_LAMBDA {
      const Floats dot = hn::ConvertTo(FloatTag(), Sums::total(dots[r][v]));
      Floats sum =
          hn::MulAdd(dot * weights_at(Layout::kScales + group, v), scale, load(row, v * kLanes));
      if constexpr (Layout::kShifted) {
        sum = hn::MulAdd(total, weights_at(Layout::kShifts + group, v), sum);
      }
      store(sum, row, v * kLanes);
    });
  });
}

template <class Sums, class Layout>
HWY_NOINLINE void add_step(const std::byte* cells, const float* panel, Index groups,
                           const Matrix sums, Fetcher& next_panel) {
  Fetcher fetcher = next_panel;
  const auto* strip = reinterpret_cast<const Rounded<Layout::kGroup>*>(cells);
  for (Index row = 0; row < sums.rows; row += kInt8StripRows) {
    for (Index group = 0; group < groups; ++group) {
      fetcher.advance();
      for (Index col = 0; col < sums.cols; col += kTileVectors * kLanes) {
        add_group<Sums, Layout>(strip + group * kInt8StripRows, panel + col, group,
                                sums.floats() + row * kInt8PanelCols + col);
      }
    }
    strip += Layout::kGroups * kInt8StripRows;
  }
  next_panel = fetcher;
}

template <class Block>
HWY_NOINLINE void pack_step(const Matrix b, Index first, Index depth, float* panel) {
  constexpr Index kWords = LayoutOf<Block>::kWords;
  const Block* start = reinterpret_cast<const Block*>(b.data) + b.position(first) / Block::kValues;
  const Index stride = b.col_stride / Block::kValues;
  HWY_ALIGN float columns[kLanes * kWords];
  if (depth < kInt8Step) std::memset(columns, 0, sizeof columns);
  for (Index col = 0; col < round_up(b.cols, kTileVectors * kLanes); col += kLanes) {
    for (Index i = 0; i < kLanes; ++i) {
      // Columns that are missing repeat the last one.
      const Block* column = start + std::min(col + i, b.cols - 1) * stride;
      for (Index index = 0; index < depth / Block::kValues; ++index) {
        unpack_block(column[index], index, columns + i * kWords);
      }
    }
    turn_columns(columns, kWords, panel + col);
  }
}

template <class Sums, class Block>
void multiply(const Int8Strips& a, Index first_strip, const Matrix& b, const Matrix& sums) {
  using Layout = LayoutOf<Block>;
  HWY_ALIGN float panel[Layout::kWords * kInt8PanelCols];
  const Index bytes = storage_bytes(Block::kType, b.size());
  const Index times = ceil_div(sums.rows, kInt8StripRows) * b.rows / Block::kGroup;
  Fetcher fetcher{b.data, storage_bytes(Block::kType, b.position(0, b.cols)),
                  round_up(ceil_div(bytes, times), kLineBytes)};
  const Index end = fetcher.at + bytes;
  for (Index first = 0; first < b.rows; first += kInt8Step) {
    const Index depth = std::min(kInt8Step, b.rows - first);
    pack_step<Block>(b, first, depth, panel);
    add_step<Sums, Layout>(a.cell(first / kInt8Step, first_strip), panel, depth / Block::kGroup,
                           sums, fetcher);
    if (fetcher.at >= end) fetcher.bytes_each_time = 0;
  }
}

template <class Sums>
Int8Tiles table(DType weights) {
  return blocks::with_layout(weights, []<class Block>(blocks::Tag<Block> /*tag*/) -> Int8Tiles {
    if constexpr (Sums::template kTakes<Block>) {
      return {LayoutOf<Block>::kGroups * kInt8StripRows * sizeof(Rounded<Block::kGroup>),
              round_strip<Sums, Block::kGroup, kCenter<Block>>, multiply<Sums, Block>};
    }
    return {};
  });
}

Int8Tiles make_int8_tiles(Isa isa, DType weights) {
  return multiplies_int8(isa) ? table<VnniSums>(weights) : table<ShortSums>(weights);
}

#else

Int8Tiles make_int8_tiles(Isa /*isa*/, DType /*weights*/) { return {}; }

#endif

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

Int8Tiles int8_tiles(Isa isa, DType weights) {
  return GRAFT_BUILD_FOR(isa, make_int8_tiles)(isa, weights);
}

}  // namespace graft::cpu
#endif
