#include "server/openai/long_prompts.h"

#include <algorithm>
#include <bit>

#include "base/json.h"
#include "base/utf8.h"
#include "graft/error.h"

// A size in bytes proves nothing: a template may trim white space or drop earlier reasoning, and a
// token may stand for any number of bytes. So an abridged prompt takes the way of the whole one.
// Each long string keeps a short head, which may open a tag, and its tail, which is what a template
// keeps if it cuts at a closing tag.
namespace graft::server {
namespace {

constexpr std::size_t kHeadBytes = 32;
constexpr std::size_t kMinTailBytes = 96;
// A head may be one that the whole prompt does not print, and tokens differ around the cut.
constexpr Index kTokensPerCut = kHeadBytes + 32;
// Less than this is quickly tokenised whole.
constexpr Index kMinAbridgedBytes = 32 << 10;

Index text_bytes(const Json& value) {
  if (value.is_string()) return std::ssize(value.get_ref<const std::string&>());
  if (!value.is_structured()) return 0;
  Index bytes = 0;
  for (const Json& item : value) bytes += text_bytes(item);
  return bytes;
}

// Keeps one part in `divisor` of each long string.
struct Abridger {
  Index divisor = 1;
  Index cuts = 0;

  std::string cut(std::string_view text) {
    const std::size_t kept = std::max<std::size_t>(text.size() / divisor, kMinTailBytes);
    if (text.size() <= kHeadBytes + kept) return std::string(text);
    std::size_t head = kHeadBytes;
    std::size_t tail = text.size() - kept;
    while (head > 0 && utf8::is_continuation(text[head])) --head;
    while (tail < text.size() && utf8::is_continuation(text[tail])) ++tail;
    ++cuts;
    return std::string(text.substr(0, head)).append(text.substr(tail));
  }

  Json copy(const Json& value) {
    if (value.is_string()) return cut(value.get_ref<const std::string&>());
    if (value.is_array()) {
      Json::array_t items;
      items.reserve(value.size());
      for (const Json& item : value) items.push_back(copy(item));
      return items;
    }
    if (!value.is_object()) return value;
    // Filled as a list, since each insertion would search the object.
    Json::object_t object;
    Json::object_t::Container& pairs = object;
    pairs.reserve(value.size());
    for (const auto& [key, item] : value.get_ref<const Json::object_t&>()) {
      pairs.emplace_back(key, copy(item));
    }
    return object;
  }
};

}  // namespace

bool is_far_too_long(const Json& prompt, Index max_tokens, PromptEncoder encode) {
  const Index first_bytes = std::max(kMinAbridgedBytes, 2 * max_tokens);
  const Index bytes = text_bytes(prompt);
  for (Index divisor = std::bit_floor<std::uint64_t>(bytes / first_bytes); divisor > 1;
       divisor /= 2) {
    Abridger abridger{divisor};
    const Json part = abridger.copy(prompt);
    // Its strings are many and short.
    if (text_bytes(part) > bytes - bytes / 4) return false;
    try {
      if (std::ssize(encode(part)) > max_tokens + abridger.cuts * kTokensPerCut) return true;
    } catch (const InputError&) {
      // A cut may be the cause. If not, the whole prompt fails too, before it is tokenised.
      continue;
    }
  }
  return false;
}

}  // namespace graft::server
