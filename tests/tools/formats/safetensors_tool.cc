// safetensors_tool INPUT OUTPUT [F32|F16|BF16] reads a file or a model's folder, and writes all of
// its tensors to one file, in their own types or the one given.
#include <cstdio>
#include <string_view>
#include <vector>

#include "formats/safetensors.h"
#include "formats/write_safetensors.h"
#include "graft/error.h"

namespace graft {
namespace {

void copy(const Path& from, const Path& to, std::string_view type_name) {
  const Safetensors input =
      is_directory(from) ? Safetensors::open_model(from) : Safetensors::open_file(from);
  std::vector<OutputTensor> tensors;
  for (const std::string& name : input.names()) {
    const StoredTensor tensor = input.get(name);
    tensors.push_back({name, LazyTensor::of(tensor), tensor.type});
    for (const DType type : {DType::F32, DType::F16, DType::BF16}) {
      if (type_name == dtype_name(type)) tensors.back().file_type = type;
    }
  }
  write_safetensors(to, tensors, input.metadata());
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  if (argc < 3) return 1;
  try {
    graft::copy(argv[1], argv[2], argc > 3 ? argv[3] : "");
    return 0;
  } catch (const graft::InputError& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
}
