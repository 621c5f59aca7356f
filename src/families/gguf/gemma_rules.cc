#include "families/gguf/gemma_rules.h"

#include <algorithm>

namespace graft {
namespace {

constexpr std::string_view kWindow = "attention.sliding_window";
constexpr std::string_view kWindowPattern = "attention.sliding_window_pattern";

void write_unusual_rope(GgufWriting& out) {
  if (rope_base(out.config, 10000) != 10000 || rope_settings(out.config).has("factor"))
    write_rope(out, 10000);
}

void write_two_ropes_and_cap(GgufWriting& out) {
  write_rope(out, 1e6);
  out.set_number("rope.freq_base_swa",
                 out.config.section("rope_parameters")
                     .section("sliding_attention")
                     .positive("rope_theta", out.config.positive("rope_local_base_freq", 10000)));
  if (out.spec.logit_soft_cap != 0)
    out.set_number("final_logit_softcapping", out.spec.logit_soft_cap);
}

void read_two_ropes_and_cap(GgufReading& in) {
  read_rope(in, "rope_parameters.full_attention");
  in.set("rope_parameters.sliding_attention.rope_type", "default");
  in.set("rope_parameters.sliding_attention.rope_theta", in.number("rope.freq_base_swa", 10000));
  read_soft_cap(in, "final_logit_softcapping", 0);
}

}  // namespace

void write_windows(GgufWriting& out, std::optional<Index> usual) {
  std::vector<Index> slides;
  Index window = 0;
  for (std::size_t block = 0; block < out.spec.blocks.size(); ++block) {
    window = std::max(window, out.attention(block).window);
    slides.push_back(out.attention(block).window > 0 ? 1 : 0);
  }
  out.set_size(kWindow, window > 0 ? window : out.config.size("sliding_window", 4096));
  if (!usual || slides != all_but_every(std::ssize(slides), *usual)) {
    out.set(kWindowPattern, GgufValue::array(GgufType::Bool, slides));
  }
}

std::vector<Index> read_windows(GgufReading& in, Index usual, Index usual_window) {
  const Index window = in.size(kWindow, usual_window);
  std::vector<Index> slides =
      in.is_list(kWindowPattern)
          ? in.per_block(kWindowPattern)
          : all_but_every(in.blocks(), window == 0 ? 1 : in.size(kWindowPattern, usual));
  in.set("layer_types", layer_types(slides, "sliding_attention"));
  if (window > 0) in.set("sliding_window", window);
  return slides;
}

void read_query_scale(GgufReading& in, Index unusual_blocks) {
  const Index heads = std::max<Index>(in.per_block("attention.head_count")[0], 1);
  in.set("query_pre_attn_scalar",
         in.blocks() == unusual_blocks ? in.size("embedding_length") / heads : read_head_size(in));
}

void read_soft_cap(GgufReading& in, std::string_view key, double fallback) {
  in.set(key, nullptr);
  if (const double cap = in.number(key, fallback); cap != 0) in.set(key, cap);
}

const GgufRule kUnusualRope = {write_unusual_rope, kRope<10000>.read};
const GgufRule kTwoRopesAndCap = {write_two_ropes_and_cap, read_two_ropes_and_cap};

}  // namespace graft
