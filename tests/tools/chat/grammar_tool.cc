// Lets the reference tests drive constrained decoding. Reads a JSON object on standard input.
//
//   grammar_tool match             {"schema", "texts"}: whether each text matches
//   grammar_tool walk TOKENIZER    {"schema", "count"}: the ids of random answers under the mask
//   grammar_tool masks TOKENIZER   {"schema", "steps"}: what is allowed around each list of ids
//   grammar_tool speed TOKENIZER   {"schema", "ids"}: processor time to mask and accept each id
//
// TOKENIZER is a tokenizer.json. The end token is the first id beyond it.

#include <algorithm>
#include <cmath>
#include <ctime>
#include <iostream>
#include <iterator>
#include <numeric>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/random.h"
#include "grammar/constraint.h"
#include "platform/error.h"

namespace graft {
namespace {

double processor_microseconds() { return 1e6 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

class Driver {
 public:
  Driver(Grammar grammar, const Path& file)
      : grammar_(std::move(grammar)),
        tokenizer_(Tokenizer::from_json(read_file(file, kMaxJsonFileBytes), file.string())),
        index_(tokenizer_),
        end_(tokenizer_.size()),
        logits_(end_ + 100) {}

  // Favours punctuation, and in a long answer what closes a value, so that each walk ends.
  Json walks(int count) {
    constexpr std::size_t kLong = 200;
    constexpr std::size_t kEndless = 5000;
    const std::vector<std::uint64_t> early = weights("{}[]\",\\", 12);
    const std::vector<std::uint64_t> late = weights("}]\"", 1000);
    Json answers = Json::array();
    for (int seed = 0; seed < count; ++seed) {
      Random random(seed);
      Constraint constraint = start();
      std::vector<TokenId> ids;
      for (TokenId id = 0;
           (id = draw(allowed(constraint), ids.size() < kLong ? early : late, random)) != end_;) {
        constraint.accept(id);
        ids.push_back(id);
        ensure(ids.size() < kEndless, "a walk to end");
      }
      answers.push_back(ids);
    }
    return answers;
  }

  Json masks(const std::vector<std::vector<TokenId>>& steps) {
    Constraint constraint = start();
    Json result = Json::array({allowed(constraint)});
    for (const std::vector<TokenId>& ids : steps) {
      for (const TokenId id : ids) constraint.accept(id);
      result.push_back(allowed(constraint));
    }
    return result;
  }

  Json speed(const std::vector<TokenId>& ids) {
    Constraint constraint = start();
    std::vector<double> times;
    for (const TokenId id : ids) {
      const double before = processor_microseconds();
      constraint.mask(logits_);
      constraint.accept(id);
      times.push_back(processor_microseconds() - before);
    }
    std::ranges::sort(times);
    return {{"median_us", times.at(times.size() / 2)},
            {"mean_us", std::round(std::reduce(times.begin(), times.end()) / times.size())},
            {"most_us", times.back()}};
  }

 private:
  Constraint start() const { return {grammar_, index_, {&end_, 1}}; }

  std::vector<TokenId> allowed(Constraint& constraint) {
    std::ranges::fill(logits_, 1.0F);
    constraint.mask(logits_);
    std::vector<TokenId> ids;
    for (TokenId id = 0; id < std::ssize(logits_); ++id) {
      if (logits_[id] == 1.0F) ids.push_back(id);
    }
    return ids;
  }

  std::vector<std::uint64_t> weights(std::string_view favoured, std::uint64_t weight) const {
    std::vector<std::uint64_t> result(logits_.size(), 1);
    for (TokenId id = 0; id < end_; ++id) {
      if (tokenizer_.token_bytes(id).find_first_of(favoured) != std::string::npos) {
        result[id] = weight;
      }
    }
    return result;
  }

  static TokenId draw(const std::vector<TokenId>& ids, const std::vector<std::uint64_t>& weights,
                      Random& random) {
    std::vector<std::uint64_t> sums{0};
    for (const TokenId id : ids) sums.push_back(sums.back() + weights[id]);
    return ids[std::ranges::upper_bound(sums, random.below(sums.back())) - sums.begin() - 1];
  }

  Grammar grammar_;
  Tokenizer tokenizer_;
  TokenIndex index_;
  TokenId end_;
  std::vector<float> logits_;
};

Json run(const std::vector<std::string>& arguments) {
  const std::string& command = arguments.at(0);
  const Json request = parse_json(std::string(std::istreambuf_iterator(std::cin), {}), "input");
  const Grammar grammar = Grammar::json_schema(request.at("schema"));
  if (command == "match") {
    Json result = Json::array();
    for (const Json& text : request.at("texts")) {
      result.push_back(grammar.matches(text.get<std::string>()));
    }
    return result;
  }
  Driver driver(grammar, arguments.at(1));
  if (command == "walk") return driver.walks(request.at("count"));
  if (command == "masks") return driver.masks(request.at("steps"));
  if (command == "speed") return driver.speed(request.at("ids"));
  fail_input("unknown command {}", command);
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  try {
    std::cout << graft::run({argv + 1, argv + argc}) << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
