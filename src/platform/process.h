#pragma once

#include <bitset>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

// The running process: its environment, its standard streams and its memory.
namespace graft {

/// The variable's value, or `fallback` if it is unset or empty.
std::string environment(const char* name, std::string_view fallback = {});

int process_id();
std::filesystem::path own_program();
std::string host_name();

using CoreSet = std::bitset<1024>;
/// The cores that this process, or the one that started it, may run on.
CoreSet allowed_cores(bool of_parent = false);

inline constexpr int kStandardInput = 0, kStandardOutput = 1, kStandardError = 2;

/// Call it before any file is opened.
void reserve_standard_streams();
bool is_terminal(int stream);
/// Of standard error, or 80.
std::ptrdiff_t terminal_columns();
/// False, with `errno` set, if the stream fails. A signal's handler may call it.
bool write_to(int stream, std::string_view text);

/// Zeroed pages of their own. Null, with `errno` set, if there are none.
std::shared_ptr<std::byte> allocate_pages(std::size_t bytes);
bool set_pages_writable(std::byte* start, std::size_t bytes, bool writable);

/// From now on, large blocks of the heap go back to the system as they are freed.
void limit_heap_growth();
void trim_heap();

}  // namespace graft
