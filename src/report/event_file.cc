#include "report/event_file.h"

#include <bit>
#include <boost/crc.hpp>
#include <string>

// TFRecords of TensorFlow's Event messages. Five fields do not call for the protobuf library.
namespace graft {
namespace {

enum class Wire : std::uint8_t { Varint = 0, Fixed64 = 1, Bytes = 2, Fixed32 = 5 };

template <class Value>
std::string bytes_of(Value value) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(unsigned number, Wire wire, const std::string& value) {
  return varint(number << 3 | static_cast<unsigned>(wire)) +
         (wire == Wire::Bytes ? varint(value.size()) : "") + value;
}

std::string masked_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return bytes_of<std::uint32_t>(std::rotr<std::uint32_t>(castagnoli.checksum(), 15) + 0xA282EAD8);
}

std::string event_record(double unix_time, const std::string& fields) {
  const std::string event = field(1, Wire::Fixed64, bytes_of(unix_time)) + fields;
  const std::string length = bytes_of<std::uint64_t>(event.size());
  return length + masked_checksum(length) + event + masked_checksum(event);
}

std::string step_record(const StepMetrics& step, double unix_time) {
  std::string summary;
  const auto add = [&](const char* tag, std::optional<double> value) {
    if (!value) return;
    const std::string number = field(2, Wire::Fixed32, bytes_of(static_cast<float>(*value)));
    summary += field(1, Wire::Bytes, field(1, Wire::Bytes, tag) + number);
  };
  add("train/loss", step.loss);
  add("train/grad_norm", step.grad_norm);
  add("train/learning_rate", step.learning_rate);
  add("train/tokens_per_second", static_cast<double>(step.tokens) / step.seconds);
  add("train/aux_loss", step.aux_loss);
  add("eval/loss", step.eval_loss);
  return event_record(unix_time,
                      field(2, Wire::Varint, varint(step.step)) + field(5, Wire::Bytes, summary));
}

}  // namespace

EventFile::EventFile(Path path, std::span<const StepMetrics> history, double unix_time)
    : file_(std::move(path), OpenFile::Mode::Replace) {
  file_.write(event_record(unix_time, field(3, Wire::Bytes, "brain.Event:2")));
  for (const StepMetrics& step : history) append(step, unix_time += step.seconds);
}

void EventFile::append(const StepMetrics& step, double unix_time) {
  file_.write(step_record(step, unix_time));
}

}  // namespace graft
