#include "weights/gguf_view.h"

#include <algorithm>

#include "api/internals.h"
#include "graft/checkpoint.h"
#include "platform/error.h"

namespace graft {

struct GgufView::State {
  Model model;
  GgufMetadata metadata;
  std::vector<Tensor> tensors;
  std::map<std::string, LazyTensor, std::less<>> values;
};

GgufView::GgufView(const Model& model, Reporter& reporter, Recompute recompute) {
  const ModelWeights& model_weights = Internals::of(model).model_weights;
  const ViewSettings settings = {.recompute = recompute};
  State state = {model, view_metadata(model_weights, settings, reporter)};
  for (ViewTensor& tensor : view_tensors(model_weights, lazy_modules(model_weights), settings)) {
    const Shape& shape = tensor.values.shape;
    state.tensors.push_back(
        {tensor.name, {shape.rbegin(), shape.rend()}, std::string(dtype_name(tensor.file_type))});
    state.values.emplace(tensor.name, std::move(tensor.values));
  }
  state_ = std::make_shared<const State>(std::move(state));
}

const GgufMetadata& GgufView::metadata() const { return state_->metadata; }

const std::vector<GgufView::Tensor>& GgufView::tensors() const { return state_->tensors; }

const std::vector<std::string>& GgufView::unread() const {
  return Internals::of(state_->model).model_weights.unread();
}

void GgufView::read(std::string_view name, std::int64_t first_row, std::span<float> values) const {
  const auto found = state_->values.find(name);
  if (found == state_->values.end()) fail_input("the view has no tensor '{:.200}'", name);
  const LazyTensor& tensor = found->second;
  const Index rows = std::ssize(values) / tensor.cols();
  if (std::ssize(values) % tensor.cols() != 0 || first_row < 0 ||
      first_row > tensor.rows() - rows) {
    fail_input("cannot read {} values from row {} of '{}', which has {} rows of {}", values.size(),
               first_row, name, tensor.rows(), tensor.cols());
  }
  if (rows > 0) tensor.decode(first_row, values);
}

}  // namespace graft
