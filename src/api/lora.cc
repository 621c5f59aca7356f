#include "graft/lora.h"

#include <algorithm>

#include "adapters/slot_pool.h"
#include "adapters/targets.h"
#include "api/internals.h"
#include "platform/error.h"
#include "platform/machine.h"
#include "runtime/devices.h"

namespace graft {

struct LoraSlotPool::State {
  Model model;
  SlotPool pool;
};

LoraSlotPool::LoraSlotPool(const Model& model, std::int64_t slots, const LoraSlotOptions& options,
                           Precision precision) {
  const std::span<const ModuleSpec> modules = Internals::of(model).model_weights.modules();
  SlotLayout layout(modules, find_slot_targets(modules, options.targets), options.max_rank,
                    slot_type(precision));
  check_pool_fits(layout, slots, available_memory());
  state_ = std::make_unique<State>(State{model, SlotPool(std::move(layout), slots)});
}

LoraSlotPool::LoraSlotPool(LoraSlotPool&& other) noexcept = default;
LoraSlotPool& LoraSlotPool::operator=(LoraSlotPool&& other) noexcept = default;
LoraSlotPool::~LoraSlotPool() = default;

std::int64_t LoraSlotPool::slots() const { return state_->pool.slots(); }
std::int64_t LoraSlotPool::bytes() const { return state_->pool.bytes(); }

void LoraSlotPool::load(std::int64_t slot, const Adapter& adapter) {
  const AdapterData data = adapter_for(adapter, Internals::of(state_->model).model_weights);
  state_->pool.layout().check(data);
  state_->pool.land(slot, data);
}

std::span<const std::byte> LoraSlotPool::slot_bytes(std::int64_t slot) const {
  return {state_->pool.slot(slot), static_cast<std::size_t>(state_->pool.layout().bytes())};
}

std::span<const std::byte> LoraSlotPool::region(std::int64_t slot, std::string_view module,
                                                LoraAbKind kind) const {
  const SlotLayout& layout = state_->pool.layout();
  const std::span<const ModuleSpec> modules = layout.modules();
  const ModuleId id = std::ranges::find(modules, module, &ModuleSpec::name) - modules.begin();
  if (id == modules.size() || !layout.covers(id)) {
    fail_input("the slots cover no module '{:.200}'", module);
  }
  const Matrix region = layout.region(state_->pool.slot(slot), id, kind);
  return {region.data, static_cast<std::size_t>(float_bytes(region.type, region.size()))};
}

}  // namespace graft
