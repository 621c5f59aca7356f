#include "graft/model.h"

#include "api/internals.h"
#include "formats/hub.h"

namespace graft {

Model Model::open(const std::string& name, Reporter& reporter) {
  Model model;
  model.state_ = std::make_shared<const State>(
      State{name, Checkpoint::open(locate_model(name, ModelFiles::All, reporter), reporter)});
  return model;
}

const std::filesystem::path& Model::folder() const { return state_->checkpoint.folder(); }

Adapter Adapter::open(const std::filesystem::path& folder, const Model& model, Reporter& reporter) {
  Adapter adapter;
  adapter.state_ = std::make_shared<const State>(
      State{folder, model, read_adapter(folder, Internals::of(model).checkpoint, reporter)});
  return adapter;
}

}  // namespace graft
