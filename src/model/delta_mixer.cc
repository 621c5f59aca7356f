#include "model/sublayer.h"

namespace graft {

void run_sublayer(Pass& /*pass*/, const BlockContext& /*block*/, const DeltaRuleSpec& /*spec*/,
                  const Sublayer& /*place*/) {
  ensure(false, "no family to ask for this sublayer");
}

}  // namespace graft
