// hub_tool NAME [--without-weights] [--no-pauses [--small-requests]] prints the model's path. What
// the hub code reports goes to standard error, and so does the time that it would have slept.
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <string_view>
#include <vector>

#include "formats/hub.h"
#include "graft/error.h"

namespace {

struct PrintingReporter : graft::Reporter {
  void notice(std::string_view message) override { fmt::print(stderr, "notice: {}\n", message); }
  void warning(std::string_view message) override { fmt::print(stderr, "warning: {}\n", message); }
  void progress(std::string_view task, double done, double total,
                std::string_view /*detail*/) override {
    fmt::print(stderr, "progress: {}: {:.0f}/{:.0f}\n", task, done, total);
  }
};

graft::Path locate(const std::vector<std::string>& arguments) {
  const auto has = [&](std::string_view flag) { return std::ranges::count(arguments, flag) > 0; };
  const auto files =
      has("--without-weights") ? graft::ModelFiles::WithoutWeights : graft::ModelFiles::All;
  PrintingReporter reporter;
  if (!has("--no-pauses")) return graft::locate_model(arguments.at(0), files, reporter);
  graft::HubSettings settings = graft::HubSettings::from_environment();
  if (has("--small-requests")) settings.max_request_bytes = 100'000;
  std::chrono::milliseconds slept{0};
  settings.sleep = [&](std::chrono::milliseconds pause) { slept += pause; };
  graft::Path path = graft::fetch_model(arguments.at(0), files, settings, reporter);
  fmt::print(stderr, "slept {} ms\n", slept.count());
  return path;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    fmt::print("{}\n", locate({argv + 1, argv + argc}).string());
    return 0;
  } catch (const graft::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const graft::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
