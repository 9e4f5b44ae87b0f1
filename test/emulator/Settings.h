// How a test steers the emulator, and how the emulator answers. README.md lists the variables.

#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace hp::emulator {

enum class Fault : uint8_t { None, NcclDoesNotWait, NobodyWaitsForNccl, RemoteError };

struct Settings {
  int devices = 0;
  size_t memoryBytes = 0;
  uint32_t seed = 0;
  std::chrono::microseconds longestDelay{};
  /// Whether each NCCL call waits, on the host, until its peers have made theirs.
  bool callsMeet = false;
  Fault fault = Fault::None;
  std::string logFolder;
};

/// The first call starts the emulated driver. Like CUDA's, it does not survive a fork.
const Settings &settings();

/// The exit status of a process that broke a rule which a GPU would not always enforce.
inline constexpr int kBrokenRule = 70;
[[noreturn]] void fail(std::string_view complaint);

/// Adds a line to this process's log, if there is one.
void log(std::string_view kind, std::string_view what);

} // namespace hp::emulator
