// All ranks' events are written in one sequence, in which both ends of a transfer start together,
// and before either finishes. A single thread could run that sequence without ever waiting. So the
// first event of it that is still to run can always run, and each link's two ends see one order.
// That holds too if a start blocks until the other end starts, as it may on a GPU.
//
// The sequence takes the jobs by their predicted ends. A receive therefore starts before the job
// that its rank is running when the message leaves.

#include "passes/pipeline/schedule/Transfers.h"

#include <format>
#include <map>
#include <queue>
#include <stdexcept>

namespace hp::schedule {
namespace {

struct Message {
  size_t channel = 0;
  int64_t microbatch = 0, sender = 0, receiver = 0;
  /// The position of the job that reads it.
  size_t reader = 0;
};

class Sequencer {
public:
  Sequencer(const Timeline &timeline, const std::vector<Channel> &channels)
      : timeline(timeline), ranks(timeline.ranks.size()), events(timeline.ranks.size()) {
    // The rank and position of each job, by its kind and then its micro-batch.
    std::map<std::pair<Work, int64_t>, std::map<int64_t, std::pair<int64_t, size_t>>> places;
    for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
      const std::vector<Job> &jobs = timeline.ranks[rank];
      ranks[rank].mail.resize(jobs.size());
      for (size_t position = 0; position < jobs.size(); ++position)
        places[{jobs[position].work, jobs[position].stage}][jobs[position].microbatch] = {rank,
                                                                                          position};
    }
    for (size_t index = 0; index < channels.size(); ++index) {
      const auto &writers = places[{channels[index].fromWork, channels[index].fromStage}];
      const auto &readers = places[{channels[index].toWork, channels[index].toStage}];
      for (const auto &[microbatch, to] : readers) {
        const auto from = writers.find(microbatch);
        if (from == writers.end())
          throw std::invalid_argument(std::format(
              "the timeline has no job that sends micro-batch {} from stage {} to stage {}",
              microbatch, channels[index].fromStage, channels[index].toStage));
        const Message message{index, microbatch, from->second.first, to.first, to.second};
        ranks[message.sender].mail[from->second.second].outgoing.push_back(message);
        ranks[message.receiver].mail[message.reader].incoming.push_back(message);
      }
      if (readers.size() != writers.size())
        throw std::invalid_argument(
            std::format("the timeline lacks a job that receives what stage {} sends to stage {}",
                        channels[index].fromStage, channels[index].toStage));
    }
  }

  std::vector<std::vector<Event>> run() {
    for (int64_t rank = 0; rank < std::ssize(ranks); ++rank)
      offer(rank);
    while (!ready.empty()) {
      const int64_t rank = ready.top().second;
      ready.pop();
      writeJob(rank);
    }
    for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
      if (ranks[rank].next < ranks[rank].mail.size())
        throw std::invalid_argument(std::format(
            "the timeline cannot finish: job {} of rank {} waits for a message from a later job",
            ranks[rank].next, rank));
      finishSends(rank, ranks[rank].sending.size());
    }
    return std::move(events);
  }

private:
  struct Mail {
    std::vector<Message> incoming, outgoing;
    /// Of `incoming`.
    size_t sent = 0;
  };
  struct Rank {
    /// By job.
    std::vector<Mail> mail;
    size_t next = 0;
    /// Its unfinished sends. A job that takes time has run beside the first `overlapped`.
    std::vector<Message> sending;
    size_t overlapped = 0;
  };

  void offer(int64_t rank) {
    const Rank &state = ranks[rank];
    if (state.next < state.mail.size() &&
        state.mail[state.next].sent == state.mail[state.next].incoming.size())
      ready.emplace(timeline.ranks[rank][state.next].end, rank);
  }

  void write(Action action, const Message &message) {
    const bool isSend = action == Action::StartSend || action == Action::FinishSend;
    events[isSend ? message.sender : message.receiver].push_back(
        {action, message.channel, message.microbatch, isSend ? message.receiver : message.sender});
  }

  void finishSends(int64_t rank, size_t count) {
    std::vector<Message> &sending = ranks[rank].sending;
    for (size_t i = 0; i < count; ++i)
      write(Action::FinishSend, sending[i]);
    sending.erase(sending.begin(), sending.begin() + static_cast<ptrdiff_t>(count));
  }

  void writeJob(int64_t rank) {
    Rank &state = ranks[rank];
    const Job &job = timeline.ranks[rank][state.next];
    const Mail &mail = state.mail[state.next];
    finishSends(rank, state.overlapped);
    for (const Message &message : mail.incoming)
      write(Action::FinishReceive, message);
    events[rank].push_back({Action::Run, state.next, job.microbatch});
    state.overlapped = job.end > job.start ? state.sending.size() : 0;
    for (const Message &message : mail.outgoing) {
      write(Action::StartSend, message);
      write(Action::StartReceive, message);
      state.sending.push_back(message);
      ++ranks[message.receiver].mail[message.reader].sent;
      if (ranks[message.receiver].next == message.reader && message.receiver != rank)
        offer(message.receiver);
    }
    ++state.next;
    offer(rank);
  }

  const Timeline &timeline;
  std::vector<Rank> ranks;
  std::vector<std::vector<Event>> events;
  /// The ranks whose next job has had all its messages sent, by that job's end.
  using Entry = std::pair<double, int64_t>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> ready;
};

} // namespace

std::vector<std::vector<Event>> placeTransfers(const Timeline &timeline,
                                               const std::vector<Channel> &channels) {
  return Sequencer(timeline, channels).run();
}

} // namespace hp::schedule
