// A GGUF file, from its bytes to every value of the model that it describes.
#include <cstdint>
#include <span>

#include "platform/error.h"
#include "weights/lazy_module.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  try {
    const auto file =
        std::make_shared<const Gguf>(Gguf::parse(std::as_bytes(std::span(data, size)), "input"));
    for (const std::string& name : file->names()) {
      const StoredTensor tensor = file->get(name);
      ensure(storage_bytes(tensor.type, std::ssize(tensor.to_f32())) == std::ssize(tensor.bytes),
             "a tensor's bytes to fit its shape");
    }
    Reporter quiet;
    const ModelContents model = read_gguf(file, quiet);
    for (ModuleId id = 0; id < model.tensors.size(); ++id) {
      const LazyTensor weight = lazy_module(model.tensors[id]).weight;
      ensure(
          weight.shape == model.architecture.modules[id].weight_shape() && !weight.to_f32().empty(),
          "a weight to fit its module");
    }
  } catch (const InputError&) {
  }
  return 0;
}
