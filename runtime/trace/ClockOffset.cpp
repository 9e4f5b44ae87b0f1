#include "runtime/trace/ClockOffset.h"

#include <algorithm>

namespace hp {
namespace {

using std::chrono::nanoseconds;
using std::chrono::steady_clock;

constexpr int kQueries = 16;

void send(Communicator &group, steady_clock::time_point time, int64_t to) {
  group.wait(group.send(&time, sizeof time, c10::kByte, to, hostStream()), hostStream());
}

steady_clock::time_point receive(Communicator &group, int64_t from) {
  steady_clock::time_point time;
  group.wait(group.receive(&time, sizeof time, c10::kByte, from, hostStream()), hostStream());
  return time;
}

} // namespace

nanoseconds measureClockOffset(Communicator &group, int64_t member) {
  // The other clock is read between a question and its answer, which bounds the offset both ways.
  nanoseconds least = nanoseconds::min(), most = nanoseconds::max();
  for (int query = 0; query < kQueries; ++query) {
    steady_clock::time_point asked = steady_clock::now();
    send(group, asked, member);
    steady_clock::time_point theirs = receive(group, member);
    least = std::max<nanoseconds>(least, theirs - steady_clock::now());
    most = std::min<nanoseconds>(most, theirs - asked);
  }
  return least.count() <= 0 && most.count() >= 0 ? nanoseconds(0) : (least + most) / 2;
}

void answerClockQueries(Communicator &group, const ClockReading &now) {
  for (int query = 0; query < kQueries; ++query) {
    receive(group, 0);
    send(group, now(), 0);
  }
}

} // namespace hp
