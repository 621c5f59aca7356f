#include "families/family.h"

namespace graft {

Nonlinearity read_nonlinearity(const Config& config, std::string_view key,
                               std::string_view fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "silu" || name == "swish") return Nonlinearity::Silu;
  for (const char* same : {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast"}) {
    if (name == same) return Nonlinearity::GeluTanh;
  }
  config.refuse(key,
                "which Graft does not implement; it has silu and gelu_new (gelu_pytorch_tanh)");
}

void refuse_per_layer_config(const Config& config) {
  if (config.is_set("per_layer_config")) {
    config.refuse("per_layer_config", "which Graft does not implement for this family");
  }
}

}  // namespace graft
