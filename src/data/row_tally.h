#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "data/row_encoder.h"
#include "data/row_kind.h"

namespace graft {

/// Counts what becomes of a file's rows, to say each thing once when all are read.
class RowTally {
 public:
  RowTally(std::string name, const DataSettings& settings, RowUse use);

  /// Counts a good row, and says whether anything of it is left.
  bool add(std::int64_t line, const PlainRow& row, const EncodedRow& encoded);

  /// Throws InputError for a bad row, unless such rows are to be skipped.
  void add_bad(std::int64_t line, std::string_view cause);

  /// Throws InputError if no row is left. `lines_are_rows` is for plain text.
  void report(bool lines_are_rows, Reporter& reporter) const;

 private:
  struct Count {
    std::int64_t rows = 0;
    std::int64_t first_line = 0;

    void add(std::int64_t line);
    /// "1 row (line 7)", "3 rows (the first on line 7)".
    std::string describe() const;
  };

  [[noreturn]] void refuse_empty() const;
  void report_kinds(bool lines_are_rows, Reporter& reporter) const;
  void report_lengths(Reporter& reporter) const;
  void report_idle_options(Reporter& reporter) const;

  std::string name_;
  const DataSettings& settings_;
  RowUse use_;
  std::map<std::string, Count> kinds_;
  std::map<std::string_view, Count> caveats_;
  std::vector<std::string> unused_fields_;
  Count good_, kept_, bad_, cut_, too_long_, untrained_, split_;
  Count templated_, declined_system_, texts_, raw_pairs_;
  std::string first_cause_;
  std::int64_t targets_ = 0;
  std::int64_t lost_targets_ = 0;
};

}  // namespace graft
