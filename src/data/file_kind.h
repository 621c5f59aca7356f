#pragma once

#include <string>
#include <string_view>
#include <vector>

// What a file's name says of it.
namespace graft {

enum class FileKind {
  /// JSON, a table, Parquet or Arrow.
  Rows,
  /// Markdown and its like, which is a document wherever it lies.
  Markup,
  Text,
  Other,
};

/// In lower case, with its dot, and from before any `.gz`.
std::string data_extension(std::string_view path);
FileKind kind_of_extension(std::string_view extension);

/// Whether the file describes a dataset and is no part of it, as a README or a licence does.
bool describes_data(std::string_view file_name);

// The words by which the datasets library knows a file's split.

/// "train", "validation" or "test" for a word that means one of them, and otherwise nothing.
std::string_view split_meant_by(std::string_view word);

/// The same for a relative path: by a folder with such a word as its name, or else by the last such
/// word in it.
std::string_view split_in_path(std::string_view path);

/// Whether `words` stand in `path` between separators or digits, in any case.
bool path_has_words(std::string_view path, std::string_view words);

/// "a.txt, b.txt and 3 more".
std::string list_files(const std::vector<std::string>& names);

}  // namespace graft
