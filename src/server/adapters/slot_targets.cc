#include "server/adapters/slot_targets.h"

#include "adapters/untrained_tokens.h"
#include "weights/lazy_module.h"

namespace graft::server {

ServerOptions with_room_for_token_rows(ServerOptions options, const ModelWeights& model,
                                       const ServedAdapter& base) {
  if (!base.chat) return options;
  const LazyTensor head = lazy_module(model.tensors(model.modules().size() - 1)).weight;
  if (!find_untrained_tokens(head, base.chat->assets().tokenizer).ids.empty()) {
    options.slots.targets.push_back(model.modules().back().name);
  }
  return options;
}

}  // namespace graft::server
