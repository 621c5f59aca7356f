// view_tool MODEL [as-forward]: what the public GgufView shows, as JSON. It reads row by row.

#include <fmt/core.h>

#include "base/json.h"
#include "graft/checkpoint.h"
#include "graft/error.h"

int main(int count, char** arguments) try {
  using namespace graft;
  if (count < 2) throw InputError("usage: view_tool MODEL [as-forward]");
  Reporter quiet;
  const Model model = Model::open(arguments[1], quiet);
  const GgufView view =
      count > 2 ? GgufView(model, quiet, Recompute::AsForward) : GgufView(model, quiet);
  Json shown = {{"unread", view.unread()}};
  for (const auto& entry : view.metadata()) shown["keys"].push_back(entry.first);
  for (const auto& [name, dimensions, type] : view.tensors()) {
    const std::int64_t rows = dimensions.size() > 1 ? dimensions[1] : 1;
    std::vector<float> values(rows * dimensions[0]);
    for (std::int64_t row = 0; row < rows; ++row) {
      view.read(name, row, std::span(values).subspan(row * dimensions[0], dimensions[0]));
    }
    shown["tensors"][name] = {{"type", type}, {"dimensions", dimensions}, {"values", values}};
  }
  fmt::print("{}\n", dump_json(shown));
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
