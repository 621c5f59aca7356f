#include "graft/model.h"

#include "api/internals.h"
#include "formats/hub.h"

namespace graft {

Model Model::open(const std::string& name, Reporter& reporter, const ModelOptions& /*options*/) {
  Model model;
  const Path path = locate_model(name, ModelFiles::All, reporter);
  model.state_ = std::make_shared<const State>(
      State{name, Checkpoint::open(path, reporter),
            is_gguf_file(path) ? absolute(path).parent_path() : path});
  return model;
}

const std::filesystem::path& Model::path() const { return state_->checkpoint.path(); }
const std::filesystem::path& Model::folder() const { return state_->folder; }

Adapter Adapter::open(const std::filesystem::path& folder, const Model& model, Reporter& reporter) {
  Adapter adapter;
  adapter.state_ = std::make_shared<const State>(
      State{folder, model, read_adapter(folder, Internals::of(model).checkpoint, reporter)});
  return adapter;
}

}  // namespace graft
