#include "test/emulator/Settings.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <tuple>

namespace hp::emulator {
namespace {

bool wasForked = false;

void writeLine(int file, std::string_view head, std::string_view tail) {
  std::string line = std::string(head).append(" ").append(tail).append("\n");
  std::ignore = ::write(file, line.data(), line.size());
}

std::string textOf(const char *variable) {
  const char *text = std::getenv(variable);
  return text ? text : "";
}

uint64_t numberOf(const char *variable, uint64_t otherwise) {
  std::string text = textOf(variable);
  if (text.find_first_not_of("0123456789") != std::string::npos)
    fail(std::string(variable) + " must be a number, but is '" + text + "'");
  return text.empty() ? otherwise : std::stoull(text);
}

Fault faultNamed(const std::string &name) {
  if (name == "nccl-does-not-wait")
    return Fault::NcclDoesNotWait;
  if (name == "nobody-waits-for-nccl")
    return Fault::NobodyWaitsForNccl;
  if (name == "remote-error")
    return Fault::RemoteError;
  if (!name.empty())
    fail("there is no HP_EMULATED_FAULT '" + name + "'");
  return Fault::None;
}

const Settings *start() {
  ::pthread_atfork(nullptr, nullptr, [] { wasForked = true; });
  return new Settings{
      .devices = static_cast<int>(numberOf("HP_EMULATED_DEVICES", 8)),
      .memoryBytes = numberOf("HP_EMULATED_MEMORY", 1 << 30),
      .seed = static_cast<uint32_t>(numberOf("HP_EMULATED_SEED", 0)),
      .longestDelay = std::chrono::microseconds(numberOf("HP_EMULATED_DELAY", 300)),
      .callsMeet = numberOf("HP_EMULATED_CALLS_MEET", 0) != 0,
      .fault = faultNamed(textOf("HP_EMULATED_FAULT")),
      .logFolder = textOf("HP_EMULATED_LOG"),
  };
}

int openLog() {
  std::string path = settings().logFolder + "/" + std::to_string(::getpid()) + ".log";
  int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  if (file < 0)
    fail("cannot write " + path);
  return file;
}

} // namespace

const Settings &settings() {
  // The emulator's state is never destroyed, because its threads run until the process ends.
  static const Settings *const started = start();
  if (wasForked)
    fail("CUDA is used after a fork, but the parent process had already started it");
  return *started;
}

void fail(std::string_view complaint) {
  writeLine(STDERR_FILENO, "emulated GPU:", complaint);
  ::_exit(kBrokenRule);
}

void log(std::string_view kind, std::string_view what) {
  if (settings().logFolder.empty())
    return;
  static const int file = openLog();
  writeLine(file, kind, what);
}

} // namespace hp::emulator
