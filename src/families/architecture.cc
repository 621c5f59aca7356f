#include "families/architecture.h"

#include <algorithm>
#include <array>

#include "families/family.h"
#include "families/wrappers.h"

namespace graft {

Architecture read_architecture(const Config& config) {
  const std::string type = config.text("model_type", "");
  const Wrapper* wrapper = find_wrapper(type);
  const bool wrapped = wrapper != nullptr;
  const Config text = wrapped ? config.section("text_config") : config;
  const std::string_view default_family = wrapped ? wrapper->family : "";

  const Family& family = find_family(text, default_family);
  for (const Config& place : {config, text}) {
    if (!place.flag("is_causal", true))
      place.refuse("is_causal", "but Graft's attention is causal");
  }
  Architecture result{.family = text.text("model_type", default_family),
                      .spec = family.read_spec(text),
                      .definition = &family,
                      .text_config = text};
  ModuleNames names = family.names;
  if (wrapped) {
    if (!config.has("text_config")) config.refuse("text_config", "so the text model is unknown");
    refuse_per_layer_config(config);
    if (wrapper->drops_logit_cap && result.spec.logit_soft_cap != 0) {
      text.refuse("final_logit_softcapping",
                  "which transformers applies to the text model alone but not inside this one; set "
                  "it to null to run without it");
    }
    result.wrapper = type;
    result.spec.tied_head |= config.flag("tie_word_embeddings", wrapper->tied_head);
    names.body = wrapper->body;
  }
  result.modules = list_modules(result.spec, names);
  if (wrapped) result.modules.back().name = wrapper->head;
  return result;
}

std::string_view bare_name(std::string_view name) {
  // transformers' bodies, then what PEFT, DistributedDataParallel and torch.compile put in front.
  constexpr std::array<std::string_view, 7> kContainers = {
      "model.",      "transformer.", "language_model.", "text_model.",
      "base_model.", "module.",      "_orig_mod."};
  const auto leads = [&](std::string_view container) { return name.starts_with(container); };
  while (std::ranges::any_of(kContainers, leads)) name.remove_prefix(name.find('.') + 1);
  return name;
}

bool is_derived_tensor(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq") || name.ends_with(".position_ids");
}

}  // namespace graft
