#include "backend/self_test/self_test.h"

#include <fmt/format.h>

#include "backend/reference/reference_backend.h"
#include "backend/self_test/bench.h"
#include "platform/error.h"

namespace graft {

std::vector<Finding> run_self_test(Backend& backend, Thoroughness thoroughness) {
  // A case chains a few operations, and each may round its result the other way.
  const double allowed = backend.compute_type() == DType::F32 ? 1e-4 : 0x1p-5;
  constexpr Index kFullSize = 5;
  const std::unique_ptr<Backend> reference = make_reference_backend(backend.compute_type());
  std::vector<Finding> findings;
  for (const auto cases :
       {self_test::core_cases(), self_test::family_cases(), self_test::serving_cases()}) {
    for (const auto& [operations, run] : cases) {
      const auto error_at = [&, run = run](Index size) {
        self_test::Bench own(backend, size);
        self_test::Bench right(*reference, size);
        run(own);
        run(right);
        return own.error_against(right);
      };
      Finding& finding = findings.emplace_back(Finding{operations, error_at(1), allowed});
      // This way round, std::max keeps a NaN.
      if (thoroughness == Thoroughness::Full && finding.agrees()) {
        finding.error = std::max(error_at(kFullSize), finding.error);
      }
    }
  }
  return findings;
}

void require_sound(Backend& backend) {
  std::vector<std::string> wrong;
  for (const Finding& finding : run_self_test(backend, Thoroughness::Quick)) {
    if (!finding.agrees()) wrong.push_back(finding.operations);
  }
  if (wrong.empty()) return;
  fail(
      "{} gives wrong results for: {}. Nothing was run on it; use @device=cpu, and please report "
      "what `graft doctor` prints",
      backend.description(), fmt::join(wrong, "; "));
}

}  // namespace graft
