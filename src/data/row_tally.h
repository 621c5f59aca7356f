#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "data/row_encoder.h"
#include "data/row_reader.h"
#include "data/sources.h"

namespace graft {

/// Where a row begins.
struct RowPlace {
  const DataFile* file = nullptr;
  std::int64_t line = 0;
};

enum class RowFault { Undecodable, Blank, OfAllRows, Other };

/// Counts what becomes of the data's rows, to say each thing once when all are read.
class RowTally {
 public:
  RowTally(const DataSources& sources, const DataSettings& settings, RowUse use);

  /// Counts a good row, and says whether anything of it is left.
  bool add(RowPlace place, const PlainRow& row, const EncodedRow& encoded);

  /// Throws InputError for a bad row, unless such rows are to be skipped. In generation they
  /// keep their place instead.
  void add_bad(RowPlace place, std::string_view cause, RowFault fault);

  /// Throws InputError if no row is left. `text_unit`, such as "line", says what a row is if all
  /// the data is plain text.
  void report(std::string_view text_unit, Reporter& reporter) const;

  RowCounts counts() const;

 private:
  struct Count {
    std::int64_t rows = 0;
    RowPlace first;

    void add(RowPlace place);
  };

  /// "1 row (line 7)", "3 rows (the first on line 7)", "3 rows (the first in b.csv, line 7)".
  std::string describe(const Count& count) const;
  [[noreturn]] void refuse_empty() const;
  void report_kinds(std::string_view text_unit, Reporter& reporter) const;
  void report_lengths(Reporter& reporter) const;
  void report_idle_options(Reporter& reporter) const;

  std::string name_;
  std::size_t files_;
  const DataSettings& settings_;
  RowUse use_;
  std::map<std::string, Count> kinds_;
  std::map<std::string_view, Count> caveats_;
  FieldAudit audit_;
  Count good_, kept_, bad_, blank_, undecodable_, cut_, too_long_, untrained_, split_;
  Count templated_, declined_system_, raw_pairs_;
  std::string first_cause_;
  std::string undecodable_cause_;
  std::int64_t targets_ = 0;
  std::int64_t lost_targets_ = 0;
};

}  // namespace graft
