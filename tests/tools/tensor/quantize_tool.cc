// quantize_tool encode|decode TYPE converts its standard input from f32 to a block type, or back.
// For NF4 it only encodes, and writes the codes and then their f32 scales.
#include <cstdio>
#include <iostream>
#include <sstream>
#include <string_view>

#include "graft/error.h"
#include "tensor/quantize.h"
#include "tensor/scales.h"

namespace graft {
namespace {

void write(std::span<const std::byte> bytes) { std::fwrite(bytes.data(), 1, bytes.size(), stdout); }

void convert(bool encode, DType type, std::span<const std::byte> input) {
  const DType from = encode ? DType::F32 : type;
  const Index count = std::ssize(input) / block_size(from).bytes * block_values(from);
  ThreadPool pool(2);
  const auto [tensor, storage] = quantize({from, {count}, input}, encode ? type : DType::F32, pool);
  write(tensor.bytes);
  if (tensor.scales)
    write(std::span(tensor.scales->factors, total_bytes(tensor) - tensor.bytes.size()));
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  using graft::DType;
  if (argc != 3) return 1;
  std::ios::sync_with_stdio(false);
  std::ostringstream input;
  input << std::cin.rdbuf();
  try {
    for (int number = 0; number <= static_cast<int>(DType::NF4); ++number) {
      const auto type = static_cast<DType>(number);
      if (dtype_name(type) != argv[2]) continue;
      graft::convert(std::string_view(argv[1]) == "encode", type,
                     std::as_bytes(std::span(input.view())));
      return 0;
    }
  } catch (const graft::InputError& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
  return 1;
}
