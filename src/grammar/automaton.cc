#include "grammar/automaton.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/utf8.h"

namespace graft::grammar {
namespace {

constexpr char32_t kFirstSurrogate = 0xD800;
constexpr char32_t kCharacterCount = kLastCharacter - (kLastSurrogate - kFirstSurrogate);

std::u32string characters_of(std::string_view text) {
  std::u32string characters;
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, size] = utf8::character_at(text, at);
    characters += code;
    at += size;
  }
  return characters;
}

// The length of the longest beginning of `end` that `text` ends with.
std::size_t overlap(std::u32string_view text, std::u32string_view end) {
  while (!text.ends_with(end)) end.remove_suffix(1);
  return end.size();
}

}  // namespace

void Automaton::State::add_edge(Edge edge) {
  if (edge.first > edge.last) return;
  if (edge.first <= kLastSurrogate && edge.last >= kFirstSurrogate) {
    add_edge({edge.first, kFirstSurrogate - 1, edge.target});
    add_edge({kLastSurrogate + 1, edge.last, edge.target});
  } else if (!edges.empty() && edges.back().target == edge.target &&
             edges.back().last + 1 == edge.first) {
    edges.back().last = edge.last;
  } else {
    edges.push_back(edge);
  }
}

void Automaton::drop_dead_ends() {
  std::vector<std::vector<std::uint32_t>> sources(size());
  std::vector<std::uint32_t> live;
  for (std::uint32_t state = 0; state < size(); ++state) {
    for (const Edge& edge : states_[state].edges) sources[edge.target].push_back(state);
    if (distance(state) == 0) live.push_back(state);
  }
  for (std::size_t i = 0; i < live.size(); ++i) {
    for (const std::uint32_t source : sources[live[i]]) {
      if (distance(source) != kUnbounded) continue;
      states_[source].distance = distance(live[i]) + 1;
      live.push_back(source);
    }
  }
  is_open_ = !live.empty();
  for (State& state : states_) {
    std::erase_if(state.edges, [&](Edge edge) { return distance(edge.target) == kUnbounded; });
    char32_t covered = 0;
    for (const Edge& edge : state.edges) covered += edge.last - edge.first + 1;
    is_open_ &= covered == kCharacterCount || state.distance == kUnbounded;
  }
}

Automaton Automaton::any_text() {
  Budget budget;
  return at_least(0, budget);
}

Automaton Automaton::at_least(std::uint32_t characters, Budget& budget) {
  return explore(characters, budget, [](std::uint32_t missing, const auto& add) {
    add(0, kLastCharacter, missing == 0 ? 0 : missing - 1);
    return missing == 0;
  });
}

Automaton Automaton::one_of(std::vector<std::string> texts, Budget& budget) {
  return listed(std::move(texts), true, budget);
}

Automaton Automaton::none_of(std::vector<std::string> texts, Budget& budget) {
  return listed(std::move(texts), false, budget);
}

Automaton Automaton::listed(std::vector<std::string> texts, bool accepts_listed, Budget& budget) {
  std::ranges::sort(texts);
  // The run of texts that begin with what was read, and how many bytes that was.
  using Key = std::tuple<std::size_t, std::size_t, std::size_t>;
  return explore(Key(0, texts.size(), 0), budget, [&](const Key& key, const auto& add) {
    auto [next, end, read] = key;
    budget.spend((end - next) / 8);
    const bool is_listed = next < end && texts[next].size() == read;
    while (next < end && texts[next].size() == read) ++next;
    char32_t unlisted = 0;
    while (next < end) {
      const std::size_t begin = next;
      const auto [code, size] = utf8::character_at(texts[begin], read);
      while (next < end && utf8::character_at(texts[next], read).code == code) ++next;
      if (!accepts_listed && unlisted < code) add(unlisted, code - 1, Key());
      add(code, code, Key(begin, next, read + size));
      unlisted = code + 1;
    }
    if (!accepts_listed) add(unlisted, kLastCharacter, Key());
    return is_listed == accepts_listed;
  });
}

Automaton Automaton::through(std::string_view end, Budget& budget) {
  const std::u32string characters = characters_of(end);
  const std::set<char32_t> alphabet(characters.begin(), characters.end());
  return explore(std::size_t{0}, budget, [&](std::size_t matched, const auto& add) {
    if (matched == characters.size()) return true;
    budget.spend(alphabet.size() * matched);
    char32_t other = 0;
    for (const char32_t code : alphabet) {
      if (other < code) add(other, code - 1, 0);
      add(code, code, overlap(characters.substr(0, matched) + code, characters));
      other = code + 1;
    }
    add(other, kLastCharacter, 0);
    return false;
  });
}

Automaton Automaton::without(const std::vector<std::string>& parts, Budget& budget) {
  std::set<std::u32string> wholes;
  std::map<std::u32string, std::set<char32_t>> followers;
  for (const std::string& part : parts) {
    const std::u32string& whole = *wholes.insert(characters_of(part)).first;
    for (std::size_t i = 0; i < whole.size(); ++i) followers[whole.substr(0, i)].insert(whole[i]);
  }
  // A state is the longest end of the text that begins a part.
  return explore(std::u32string(), budget, [&](const std::u32string& seen, const auto& add) {
    budget.spend(seen.size());
    std::map<char32_t, std::u32string> next;
    for (std::size_t from = 0; from <= seen.size(); ++from) {
      const std::u32string end = seen.substr(from);
      if (wholes.contains(end)) return false;
      const auto found = followers.find(end);
      if (found == followers.end()) continue;
      for (const char32_t code : found->second) next.try_emplace(code, end + code);
    }
    char32_t other = 0;
    for (const auto& [code, longer] : next) {
      if (other < code) add(other, code - 1, {});
      add(code, code, longer);
      other = code + 1;
    }
    add(other, kLastCharacter, {});
    return true;
  });
}

Automaton Automaton::intersect(const Automaton& other, Budget& budget) const {
  using Key = std::pair<std::uint32_t, std::uint32_t>;
  return explore(Key(), budget, [&](const Key& key, const auto& add) {
    budget.spend(edges(key.first).size());
    for (const Edge& ours : edges(key.first)) {
      for (const Edge& theirs : other.edges(key.second, ours.first, ours.last)) {
        add(std::max(ours.first, theirs.first), std::min(ours.last, theirs.last),
            Key(ours.target, theirs.target));
      }
    }
    return distance(key.first) == 0 && other.distance(key.second) == 0;
  });
}

std::span<const Automaton::Edge> Automaton::edges(std::uint32_t state, char32_t first,
                                                  char32_t last) const {
  const std::vector<Edge>& all = states_[state].edges;
  const auto begin = std::ranges::lower_bound(all, first, {}, &Edge::last);
  return {begin, std::ranges::upper_bound(begin, all.end(), last, {}, &Edge::first)};
}

bool Automaton::accepts(std::string_view text) const {
  std::uint32_t state = 0;
  for (const char32_t code : characters_of(text)) {
    const std::span<const Edge> found = edges(state, code, code);
    if (found.empty()) return false;
    state = found[0].target;
  }
  return distance(state) == 0;
}

}  // namespace graft::grammar
