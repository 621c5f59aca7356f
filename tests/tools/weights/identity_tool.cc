// identity_tool MODEL...: as JSON, each model's identity and digest, and what each of the others
// differs from it in. A MODEL that ends in "@nf4" is quantised as it is loaded.

#include <fmt/core.h>

#include "base/json.h"
#include "base/thread_pool.h"
#include "weights/identity.h"

int main(int count, char** arguments) try {
  using namespace graft;
  Reporter quiet;
  ThreadPool pool(1);
  std::vector<ModelWeights> models;
  for (const std::string_view name : std::span(arguments + 1, count - 1)) {
    const bool quantizes = name.ends_with("@nf4");
    const ModelWeights model =
        ModelWeights::open(name.substr(0, name.size() - (quantizes ? 4 : 0)), quiet);
    models.push_back(quantizes ? model.quantized(DType::NF4, pool, quiet) : model);
  }
  Json shown = Json::array();
  for (const ModelWeights& model : models) {
    Json entry = {{"identity", model_identity(model)}, {"digest", weights_digest(model)}};
    for (const ModelWeights& other : models) {
      entry["differences"].push_back(identity_mismatch(model_identity(model), other).value_or(""));
    }
    shown.push_back(std::move(entry));
  }
  fmt::print("{}\n", dump_json(shown));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
