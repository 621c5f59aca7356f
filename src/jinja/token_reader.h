#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "jinja/lexer.h"
#include "jinja/limits.h"
#include "platform/error.h"

namespace graft::jinja {

/// The parsers' position among the tokens. A `word` is a name or a symbol.
class TokenReader {
 public:
  explicit TokenReader(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(std::size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }
  const Token& next() {
    const Token& token = peek();
    ++at_;
    return token;
  }
  int line() const { return peek().line; }

  bool sees(Token::Type type) const { return peek().type == type; }
  bool sees(std::string_view word, std::size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.type == Token::Type::Name || token.type == Token::Type::Symbol) &&
           token.text == word;
  }
  bool skip(std::string_view word) {
    if (!sees(word)) return false;
    ++at_;
    return true;
  }

  void expect(std::string_view word) {
    if (!skip(word)) unexpected(fmt::format("`{}`", word));
  }
  std::string_view expect(Token::Type type, std::string_view wanted) {
    if (!sees(type)) unexpected(wanted);
    return next().text;
  }
  std::string_view expect_name() { return expect(Token::Type::Name, "a name"); }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    if (sees(Token::Type::End)) fail_at(line(), fmt::format("expected {}, found the end", wanted));
    fail_at(line(), fmt::format("expected {}, found `{:.40}`", wanted, peek().text));
  }

  std::size_t position() const { return at_; }
  /// Whether `word` has been passed since `position`.
  bool passed(std::string_view word, std::size_t position) const {
    for (; position < at_; ++position) {
      if (tokens_[position].type == Token::Type::Name && tokens_[position].text == word)
        return true;
    }
    return false;
  }

  void check_nesting(int depth) const {
    if (depth <= kMaxNesting) return;
    fail_at(line(), fmt::format("nesting passes the limit of {} levels", kMaxNesting));
  }

  /// One level of the parsers' recursion, for as long as it lives.
  class Level {
   public:
    explicit Level(TokenReader& reader) : reader_(reader) { reader.check_nesting(++reader.depth_); }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --reader_.depth_; }

   private:
    TokenReader& reader_;
  };

 private:
  std::vector<Token> tokens_;
  std::size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace graft::jinja
