#include "grammar/string_formats.h"

#include <fmt/core.h>

#include <map>

namespace graft::grammar {
namespace {

std::string date() {
  const std::string year = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
  const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30))"
                          R"(|(0[13578]|1[02])-31))";
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
  return fmt::format(R"(({0}-{1}|(\d\d{2}|{2}00)-02-29))", year, day, fourth);
}

std::string time_of_day() {
  return fmt::format(R"({0}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{0}))", R"(([01]\d|2[0-3]):[0-5]\d)");
}

std::string duration() {
  return fmt::format("P({0}W|({0}Y({0}M({0}D)?)?|{0}M({0}D)?|{0}D)({1})?|{1})", R"(\d{1,6})",
                     fmt::format("T({0}H({0}M({0}S)?)?|{0}M({0}S)?|{0}S)", R"(\d{1,6})"));
}

// Five labels of this length stay within a name's 253 characters.
std::string hostname(int min_labels) {
  return fmt::format(R"(([a-zA-Z0-9](-?[a-zA-Z0-9]){{0,23}}\.){{{},4}}[a-zA-Z]{{2,24}})",
                     min_labels - 1);
}

std::string ipv4() {
  return fmt::format(R"(({0}\.){{3}}{0})", R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))");
}

std::string ipv6() {
  const std::string group = "[0-9a-fA-F]{1,4}";
  std::string pattern = fmt::format("({0}:){{7}}{0}", group);
  for (int before = 0; before <= 7; ++before) {
    pattern += '|';
    if (before > 0) pattern += fmt::format("({0}:){{{1}}}{0}", group, before - 1);
    pattern += "::";
    if (before < 7) pattern += fmt::format("({0}(:{0}){{0,{1}}})?", group, 6 - before);
  }
  return pattern;
}

std::string uri() {
  const std::string letter = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2}))";
  return fmt::format(R"([a-z][a-z0-9+.-]{{0,15}}://({0}|{1})(:([1-5]\d{{4}}|[1-9]\d{{0,3}}))?)"
                     R"(([/?]{2}*)?(#{2}*)?)",
                     hostname(1), ipv4(), letter);
}

std::string uuid(std::string_view version, std::string_view variant) {
  return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", "[0-9a-fA-F]", version,
                     variant);
}

}  // namespace

std::optional<std::string> format_pattern(std::string_view name) {
  static const std::map<std::string_view, std::string> kPatterns{
      {"date", date()},
      {"time", time_of_day()},
      {"date-time", date() + "T" + time_of_day()},
      {"duration", duration()},
      {"email", R"([\w%+-]+(\.[\w%+-]+)*@)" + hostname(2)},
      {"hostname", hostname(1)},
      {"ipv4", ipv4()},
      {"ipv6", ipv6()},
      {"uri", uri()},
      {"uuid", uuid("[0-9a-fA-F]", "[0-9a-fA-F]")},
      {"uuid4", uuid("4", "[89abAB]")}};
  if (name == "password" || name == "binary" || name == "path") return "";
  const auto found = kPatterns.find(name);
  if (found == kPatterns.end()) return std::nullopt;
  return "^(" + found->second + ")$";
}

}  // namespace graft::grammar
