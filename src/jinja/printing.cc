#include "jinja/printing.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "base/utf8.h"
#include "jinja/numbers.h"
#include "jinja/operators.h"
#include "jinja/unicode.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

std::string number_text(Value number) {
  if (number.is(Kind::Float)) return float_text(number.as_double());
  if (number.is_huge()) return std::to_string(static_cast<std::uint64_t>(number.as_number()));
  return std::to_string(number.as_integer());
}

class ReprWriter {
 public:
  explicit ReprWriter(Sandbox& sandbox) : sandbox_(sandbox) {}

  Value run(Value value) {
    write(value);
    return sandbox_.copy(out_);
  }

 private:
  void write(Value value) {
    const Sandbox::Level level(sandbox_);
    sandbox_.check_text_size(out_.size());
    switch (value.kind()) {
      case Kind::Undefined:
        return put("Undefined");
      case Kind::None:
        return put("None");
      case Kind::Bool:
        return put(value.truthy() ? "True" : "False");
      case Kind::Int:
      case Kind::Float:
        return put(number_text(value));
      case Kind::String:
        if (value.is_markup()) put("Markup(");
        quote(value.text());
        return put(value.is_markup() ? ")" : "");
      case Kind::List:
        return list("[", value.items(), "]");
      case Kind::Tuple:
        return list("(", value.items(), value.items().size() == 1 ? ",)" : ")");
      case Kind::Keys:
      case Kind::Values:
      case Kind::Items:
        put(value.type_name());
        return list("([", value.items(), "])");
      case Kind::Dict:
        return list("{", value.items(), "}", ": ");
      case Kind::Namespace:
        return list("<Namespace {", value.as<Namespace>().entries, "}>", ": ");
      default:
        fail_input("printing a {} is not supported", value.type_name());
    }
  }

  void put(std::string_view text) { out_ += text; }

  /// `pairing` stands between a dict's key and its value.
  void list(std::string_view open, Values items, std::string_view close,
            std::string_view pairing = ", ") {
    put(open);
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (i > 0) put(i % 2 == 1 ? pairing : ", ");
      write(items[i]);
    }
    put(close);
  }

  void quote(std::string_view text) {
    const auto has = [&](char c) { return text.find(c) != std::string_view::npos; };
    const char mark = has('\'') && !has('"') ? '"' : '\'';
    out_ += mark;
    for (std::size_t at = 0; at < text.size();) {
      const auto [code, size] = utf8::character_at(text, at);
      if (text[at] == mark || code == '\\') out_ += '\\';
      is_printable(code) ? put(text.substr(at, size)) : escape(code);
      at += size;
    }
    out_ += mark;
  }

  void escape(std::uint32_t code) {
    if (code == '\n') return put("\\n");
    if (code == '\r') return put("\\r");
    if (code == '\t') return put("\\t");
    if (code < 0x100) return put(fmt::format("\\x{:02x}", code));
    put(code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code));
  }

  Sandbox& sandbox_;
  std::string out_;
};

class JsonWriter {
 public:
  JsonWriter(Sandbox& sandbox, const JsonStyle& style) : sandbox_(sandbox), style_(style) {}

  Value run(Value value) {
    write(value);
    return sandbox_.copy(out_);
  }

 private:
  void write(Value value) {
    const Sandbox::Level level(sandbox_);
    sandbox_.check_text_size(out_.size());
    if (value.is(Kind::String)) {
      quote(value.text());
    } else if (value.is(Kind::List) || value.is(Kind::Tuple)) {
      const Values items = value.items();
      container("[]", items.size(), [&](std::size_t i) { write(items[i]); });
    } else if (value.is(Kind::Dict)) {
      object(value.items());
    } else {
      out_ += scalar(value);
    }
  }

  static std::string scalar(Value value) {
    if (value.is(Kind::None)) return "null";
    if (value.is(Kind::Bool)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.mismatch("a value that JSON can hold");
    if (std::isnan(value.as_double())) return "NaN";
    if (std::isinf(value.as_double())) return value.as_double() > 0 ? "Infinity" : "-Infinity";
    return number_text(value);
  }

  void object(Values entries) {
    std::vector<std::size_t> order;
    if (style_.sort_keys) {
      for (std::size_t at = 0; at < entries.size(); at += 2) order.push_back(at);
      std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
        return compare(sandbox_, Operator::Less, entries[a], entries[b]);
      });
    }
    container("{}", entries.size() / 2, [&](std::size_t i) {
      const std::size_t at = style_.sort_keys ? order[i] : 2 * i;
      entries[at].is(Kind::String) ? quote(entries[at].text()) : quote(scalar(entries[at]));
      out_ += style_.key_separator;
      write(entries[at + 1]);
    });
  }

  template <class WriteMember>
  void container(std::string_view brackets, std::size_t count, const WriteMember& write_member) {
    out_ += brackets[0];
    ++depth_;
    for (std::size_t i = 0; i < count; ++i) {
      if (i > 0) out_ += style_.item_separator;
      new_line();
      write_member(i);
    }
    --depth_;
    if (count > 0) new_line();
    out_ += brackets[1];
  }

  void new_line() {
    if (!style_.indent) return;
    sandbox_.check_text_size(out_.size() + depth_ * style_.indent->size());
    sandbox_.spend(depth_);
    out_ += '\n';
    for (std::size_t i = 0; i < depth_; ++i) out_ += *style_.indent;
  }

  void quote(std::string_view text) {
    out_ += '"';
    std::size_t plain = 0;
    for (std::size_t at = 0; at < text.size();) {
      const auto [code, size] = utf8::character_at(text, at);
      if (code < 0x20 || code == '"' || code == '\\' || (style_.ensure_ascii && code > 0x7E)) {
        out_ += text.substr(plain, at - plain);
        escape(code);
        plain = at + size;
      }
      at += size;
    }
    out_ += text.substr(plain);
    out_ += '"';
  }

  void escape(std::uint32_t code) {
    constexpr std::u32string_view kShort = U"\"\\\b\f\n\r\t";
    constexpr std::string_view kLetters = "\"\\bfnrt";
    if (const std::size_t at = kShort.find(code); at != std::u32string_view::npos) {
      out_ += {'\\', kLetters[at]};
    } else if (code < 0x10000) {
      out_ += fmt::format("\\u{:04x}", code);
    } else {
      escape(0xD800 + ((code - 0x10000) >> 10));
      escape(0xDC00 + (code & 0x3FF));
    }
  }

  Sandbox& sandbox_;
  const JsonStyle& style_;
  std::string out_;
  std::size_t depth_ = 0;
};

}  // namespace

Value to_string(Sandbox& sandbox, Value value) {
  if (value.is(Kind::String)) return value;
  return value.is(Kind::Undefined) ? Value::string("") : to_repr(sandbox, value);
}

Value to_repr(Sandbox& sandbox, Value value) { return ReprWriter(sandbox).run(value); }

Value escape_html(Sandbox& sandbox, Value value) {
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  if (value.is_markup()) return value;
  std::string out;
  for (const char c : to_string(sandbox, value).text()) {
    const std::size_t at = kSpecial.find(c);
    out += at == std::string_view::npos ? std::string_view(&c, 1) : kEntities[at];
  }
  return sandbox.copy(out, true);
}

Value to_json(Sandbox& sandbox, Value value, const JsonStyle& style) {
  return JsonWriter(sandbox, style).run(value);
}

}  // namespace graft::jinja
