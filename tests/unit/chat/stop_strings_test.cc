#include "chat/stop_strings.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "base/random.h"

namespace graft {
namespace {

// Grows the text a letter at a time.
std::pair<std::string, bool> cut_at_stop(std::string_view text,
                                         const std::vector<std::string>& stops) {
  for (std::size_t end = 0; end <= text.size(); ++end) {
    for (std::size_t begin = 0; begin < end; ++begin) {
      if (std::ranges::count(stops, text.substr(begin, end - begin)) > 0) {
        return {std::string(text.substr(0, begin)), true};
      }
    }
  }
  return {std::string(text), false};
}

TEST(StopStrings, EndTheTextHoweverItIsCut) {
  Random random(3);
  const auto word = [&](std::uint64_t least, std::uint64_t most) {
    std::string text(least + random.below(most - least + 1), 'a');
    for (char& letter : text) letter = static_cast<char>('a' + random.below(3));
    return text;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const std::vector<std::string> stops = {word(2, 5), word(3, 4)};
    StopStrings stream(stops);
    std::string whole;
    std::string passed;
    for (int piece = 0; piece < 6; ++piece) {
      const std::string text = word(0, 4);
      whole += text;
      passed += stream.push(text);
    }
    passed += stream.finish();
    ASSERT_EQ(std::pair(passed, stream.stopped()), cut_at_stop(whole, stops)) << whole;
  }
}

}  // namespace
}  // namespace graft
