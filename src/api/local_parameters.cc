#include "api/local_parameters.h"

#include <fmt/format.h>

namespace graft {

std::vector<LocalParameter> list_local_parameters(std::span<const TensorPiece> pieces,
                                                  const ModelWeights& model, bool by_tensor) {
  std::vector<LocalParameter> list;
  for (const TensorPiece& piece : pieces) {
    const TrainedTensor& whole = *piece.tensor->whole;
    const int block = model.modules()[whole.module].block;
    const std::string buffer = block == kNoBlock ? "outer" : fmt::format("block.{}", block);
    const std::string& name = by_tensor ? whole.name : buffer;
    const Index width = by_tensor && whole.shape.size() > 1 ? piece.tensor->cut.col_count() : 1;
    if (list.empty() || list.back().name != name) {
      list.push_back({name, {0}});
      if (by_tensor && whole.shape.size() > 1) list.back().shape.push_back(width);
    }
    list.back().shape[0] += piece.values.count / width;
  }
  return list;
}

}  // namespace graft
