#include "base/units.h"

#include "support/helpers.h"

namespace graft {
namespace {

TEST(FormatBytes, RoundsIntoTheNextUnit) {
  EXPECT_EQ(format_bytes(999), "999 B");
  EXPECT_EQ(format_bytes(1000), "1.0 kB");
  EXPECT_EQ(format_bytes(99'960), "100 kB");
  EXPECT_EQ(format_bytes(950'000'000), "950 MB");
  EXPECT_EQ(format_bytes(999'600'000), "1.0 GB");
  EXPECT_EQ(format_bytes(UINT64_MAX), "18.4 EB");
}

TEST(FormatBytes, NeverShowsLessThanANeed) {
  EXPECT_EQ(format_bytes_rounded_up(999), "999 B");
  EXPECT_EQ(format_bytes_rounded_up(65'100'000), "65.1 MB");
  EXPECT_EQ(format_bytes_rounded_up(65'100'001), "65.2 MB");
  EXPECT_EQ(format_bytes_rounded_up(764'000'001), "765 MB");
  EXPECT_EQ(format_bytes_rounded_up(999'000'001), "1.0 GB");
}

TEST(FormatDuration, RoundsIntoTheNextUnit) {
  EXPECT_EQ(format_duration(42.4), "42 s");
  EXPECT_EQ(format_duration(59.6), "1 min 0 s");
  EXPECT_EQ(format_duration(185), "3 min 5 s");
  EXPECT_EQ(format_duration(7830), "2 h 10 min");
}

TEST(ParseBytes, ReadsDecimalAndBinaryUnits) {
  EXPECT_EQ(parse_bytes("123"), 123U);
  EXPECT_EQ(parse_bytes("123 B"), 123U);
  EXPECT_EQ(parse_bytes("512m"), 512'000'000U);
  EXPECT_EQ(parse_bytes("8GB"), 8'000'000'000U);
  EXPECT_EQ(parse_bytes("1.5 GiB"), 3U << 29);
  EXPECT_EQ(parse_bytes("2Ki"), 2048U);
}

TEST(ParseBytes, RefusesWhatIsNoSize) {
  for (const char* text : {"", "GB", "0", "-1GB", "8XB", "8GBs", "1,5GB", "nan", "inf", "1e30"}) {
    EXPECT_THAT([&] { parse_bytes(text); }, testing::refuses("is not a size")) << text;
  }
}

}  // namespace
}  // namespace graft
