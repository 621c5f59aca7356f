#include "export/unbiased_rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/hash.h"
#include "base/random.h"
#include "tensor/blocks.h"

namespace graft {
namespace {

/// In steps of the grid. Changes spread this widely lose about 1% when they are rounded to nearest.
constexpr float kWideSpread = 0.5F;

/// The levels below and above `code`, or the grid's end twice.
template <class Block>
std::pair<int, int> levels_around(float code) {
  code = std::clamp<float>(code, Block::kMinCode, Block::kMaxCode);
  int below = Block::kMinCode;
  int above = Block::kMaxCode;
  if constexpr (blocks::HasLevels<Block>) {
    for (const int level : Block::kLevels) {
      if (static_cast<float>(level) <= code) below = std::max(below, level);
      if (static_cast<float>(level) >= code) above = std::min(above, level);
    }
  } else {
    below += static_cast<int>(code - Block::kMinCode);
    above = std::min(above, below + 1);
  }
  return {below, above};
}

template <class Block>
void put_codes(std::array<int, Block::kValues>& codes, Block& block) {
  if constexpr (Block::kType == DType::Q8_0) {
    std::ranges::copy(codes, block.codes.begin());
  } else {
    for (int& code : codes) {
      if constexpr (blocks::HasLevels<Block>) {
        code = static_cast<int>(std::ranges::find(Block::kLevels, code) - Block::kLevels.begin());
      } else {
        code -= Block::kMinCode;
      }
    }
    block.low = {};
    block.low.put_all(codes.data(), 0);
    if constexpr (blocks::HasHighBits<Block>) {
      block.high = {};
      block.high.put_all(codes.data(), decltype(block.low)::kBits);
    }
  }
}

/// Gives false, and leaves the block, if the values have moved enough to need new scales.
template <class Block>
bool move_on_grid(const float* values, Random& random, Block& block) {
  constexpr float kStep =
      blocks::HasLevels<Block> ? static_cast<float>(Block::kMaxCode - Block::kMinCode) / 15 : 1;
  std::array<int, Block::kValues> codes;
  float squares = 0;
  for (int group = 0; group < Block::kGroups; ++group) {
    const float scale = block.scale(group);
    float shift = 0;
    if constexpr (Block::kShifted) shift = block.shift(group);
    for (int i = group * Block::kGroup; i < (group + 1) * Block::kGroup; ++i) {
      codes[i] = blocks::code_at(block, i);
      const float change = values[i] - (scale * static_cast<float>(codes[i]) + shift);
      if (change == 0) continue;
      const float move = change / scale;
      const float wanted = static_cast<float>(codes[i]) + move;
      // Written so that a value that is not finite fails it too.
      const bool is_near = wanted > Block::kMinCode - kStep && wanted < Block::kMaxCode + kStep;
      if (!is_near) return false;
      squares += move * move;
      const auto [below, above] = levels_around<Block>(wanted);
      const bool up = random.uniform() * (above - below) < wanted - static_cast<float>(below);
      codes[i] = up ? above : below;
    }
  }
  if (std::sqrt(squares / Block::kValues) >= kWideSpread * kStep) return false;
  put_codes(codes, block);
  return true;
}

// `row` holds the blocks as they were.
void encode_row(DType type, const float* values, Random random, std::span<std::byte> row) {
  blocks::with_layout(type, [&]<class Block>(blocks::Tag<Block> /*tag*/) {
    for (std::size_t at = 0; at < row.size(); at += sizeof(Block), values += Block::kValues) {
      Block block;
      std::memcpy(&block, &row[at], sizeof block);
      if (move_on_grid(values, random, block)) {
        std::memcpy(&row[at], &block, sizeof block);
      } else {
        encode_values(type, std::span(values, Block::kValues), &row[at]);
      }
    }
  });
}

}  // namespace

void round_without_bias(OutputTensor& tensor, const OutputTensor& before) {
  const DType type = tensor.file_type;
  const bool is_stored = before.values.type == type && before.values.stored_row;
  if (!is_quantized(type) || before.file_type != type || (!is_stored && !before.encode)) return;
  tensor.encode = [before, type, key = hash_text(tensor.name)](
                      Index first, std::span<const float> values, std::byte* to) {
    const Index cols = before.values.cols();
    const Index rows = std::ssize(values) / cols;
    if (before.encode) {
      std::vector<float> old_values(values.size());
      before.values.decode(first, old_values);
      before.encode(first, old_values, to);
    } else {
      before.values.encode(first, rows, type, to);
    }
    const auto bytes = static_cast<std::size_t>(storage_bytes(type, cols));
    for (Index row = 0; row < rows; ++row) {
      encode_row(type, &values[row * cols], Random(derive_key(key, first + row)),
                 {to + row * bytes, bytes});
    }
  };
}

}  // namespace graft
