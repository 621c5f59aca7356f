#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <ctime>
#include <string>
#include <vector>

#include "jinja/access.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/printing.h"
#include "platform/error.h"

namespace graft::jinja {
namespace {

Value range(const Call& call) {
  const auto [first, second, third] = call.bind({"start", "stop", "step"}, 1);
  const std::int64_t start = second ? first->as_integer() : 0;
  const std::int64_t stop = second.value_or(*first).as_integer();
  const std::int64_t step = third ? third->as_integer() : 1;
  if (step == 0) fail_input("the step of a range cannot be zero");
  const long double count = std::ceil((static_cast<long double>(stop) - start) / step);
  if (count > kMaxRangeSize) fail_input("a range passes the limit of {} numbers", kMaxRangeSize);
  const auto numbers =
      call.sandbox.allocate<Value>(count > 0 ? static_cast<std::size_t>(count) : 0);
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = Value::integer(i == 0 ? start : numbers[i - 1].as_integer() + step);
  }
  return Value::sequence(Kind::Range, numbers);
}

Value dict(const Call& call) {
  if (call.positional.empty()) return make_dict(call.sandbox, call.keywords);
  if (call.positional.size() > 1) fail_input("`{}` takes one argument without a name", call.name);
  const Value source = call.positional[0];
  if (source.is(Kind::Undefined)) source.mismatch("a dict or pairs");
  std::vector<Value> entries;
  if (source.is(Kind::Dict)) {
    entries.assign(source.items().begin(), source.items().end());
  } else {
    for (const Value& item : iterate(call.sandbox, source)) {
      const Values pair = iterate(call.sandbox, item);
      if (pair.size() != 2) fail_input("`{}` needs pairs, not {} values", call.name, pair.size());
      entries.insert(entries.end(), pair.begin(), pair.end());
    }
  }
  entries.insert(entries.end(), call.keywords.begin(), call.keywords.end());
  return make_dict(call.sandbox, entries);
}

Value make_namespace(const Call& call) {
  const Values entries = dict(call).items();
  const std::span<Value> names = call.sandbox.allocate<Value>(entries.size());
  std::copy(entries.begin(), entries.end(), names.begin());
  for (std::size_t i = 0; i < names.size(); i += 2) check_namespace_name(names[i].as_string());
  return Value::object(call.sandbox.make(Namespace{names}));
}

Value raise_exception(const Call& call) {
  fail_input("{:.2000}", to_string(call.sandbox, call.only_argument("message")).text());
}

// The C library prints each field, as it does for Python, whose time has no zone.
Value strftime_now(const Call& call) {
  constexpr std::string_view kFields = "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyY%";
  const std::string_view format = call.only_argument("format").as_string();
  call.sandbox.spend(format.size());
  std::string out;
  for (std::size_t at = 0; at < format.size(); ++at) {
    if (format[at] != '%') {
      out += format[at];
      continue;
    }
    const std::string_view field = format.substr(at, format.substr(at).starts_with("%-") ? 3 : 2);
    at += field.size() - 1;
    if (field == "%z" || field == "%Z") continue;
    if (kFields.find(field.back()) == std::string_view::npos) {
      fail_input("the date field `{:.2}` is not supported", format.substr(at + 1 - field.size()));
    }
    std::array<char, 64> text{};
    out.append(text.data(), std::strftime(text.data(), text.size(), std::string(field).c_str(),
                                          &call.sandbox.now()));
    call.sandbox.check_text_size(out.size());
  }
  return call.sandbox.copy(out);
}

constexpr Builtin kFunctions[] = {
    {"namespace", make_namespace},
    {"raise_exception", raise_exception},
    {"range", range},
    {"dict", dict},
    {"strftime_now", strftime_now},
    {"cycler"},
    {"joiner"},
    {"lipsum"},
};

}  // namespace

Builtins global_functions() { return kFunctions; }

}  // namespace graft::jinja
