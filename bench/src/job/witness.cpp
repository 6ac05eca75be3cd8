#include "job/witness.hpp"

#include <mpi.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "job/job.hpp"
#include "mpx/interrupt.hpp"

namespace mpx::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::array kEndingSignals = {SIGHUP, SIGINT, SIGTERM, SIGXCPU};
// A launcher may send SIGKILL one second after its first signal.
constexpr auto kRollAfterSignal = 400ms;
constexpr auto kRoll = 2s;
constexpr auto kCallEvery = 50ms;
// The launcher kills all ranks once one exits, so the others wait this long for the writer.
constexpr auto kForWriter = 300ms;
// By then a verdict has come, and the main thread has taken it if it ever will.
constexpr auto kLongestRoll = 4s;

std::atomic<int> caught_signal = 0;
std::atomic<bool> roll_is_called = false;

}  // namespace

Witness::Witness(Results& results) : results_(results) {
  for (const int number : kEndingSignals) {
    // A signal that is ignored, as under nohup, stays ignored.
    if (std::signal(number, [](int caught) { caught_signal = caught; }) == SIG_IGN)
      std::signal(number, SIG_IGN);
  }
  set_interrupt_check(is_called);
  thread_ = std::thread([this] { serve(); });
}

Witness::~Witness() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  mailbox_.send(mailbox_.rank(), {{"kind", "hello"}});
  thread_.join();
  for (const int number : kEndingSignals) {
    if (std::signal(number, SIG_DFL) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

bool Witness::is_called() { return roll_is_called || caught_signal != 0; }

std::set<int> Witness::left_out() const {
  const std::lock_guard lock(mutex_);
  return left_out_;
}

std::set<int> Witness::stopped() const {
  return roll_.verdict.is_null() ? std::set<int>() : roll_.verdict["stopped"].get<std::set<int>>();
}

Witness::Answer Witness::own_answer() const {
  return roll_.gave_up || deadline_.load() != kNever ? Answer::waiting : Answer::busy;
}

void Witness::hear() {
  if (!roll_.heard) roll_.heard = Clock::now();
  roll_is_called = true;
}

// Pending messages come first, so that a rank that was suspended does not blame ranks that exited.
void Witness::serve() {
  for (std::chrono::milliseconds pause = kCallEvery;;) {
    const std::optional<Json> message = mailbox_.receive(pause);
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    if (message) handle(*message);
    pause = message ? 0ms : kCallEvery;
    if (message) continue;

    const Clock::time_point now = Clock::now();
    const int signal = caught_signal;
    // The leader may not have had the signal. It would then wait too long, so this rank takes over.
    const bool is_overdue =
        roll_.heard && roll_.answers.empty() && now - *roll_.heard > kRollAfterSignal + kCallEvery;
    if (signal != 0 && (!roll_.heard || is_overdue)) {
      roll_.reason = std::string("ended by a signal: ") + strsignal(signal);
      roll_.timed_out = false;
    } else if (!roll_.heard && now >= deadline_.load()) {
      roll_.reason = "timed out in one of MPI's or NCCL's own collectives";
    }
    if (roll_.answers.empty() && !roll_.reason.empty()) {
      roll_.answers.resize(mailbox_.size());
      roll_.called = now;
      hear();
    }
    if (!roll_.answers.empty() && roll_.verdict.is_null()) lead(now);
    if (!roll_.heard || (roll_.is_taken && signal == 0)) continue;

    const bool decided = !roll_.verdict.is_null();
    if (signal == 0 && stopped().contains(mailbox_.rank())) continue;  // The others may go on.
    if (!(decided && signal != 0) && now - *roll_.heard < kLongestRoll) continue;
    record();
    if (signal == 0) std::_Exit(failed);
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

void Witness::handle(const Json& message) {
  const std::string kind = message.value("kind", "");
  if (kind == "hello" || message["roll"] != left_out_.size()) return;
  const int from = message["from"];
  if (kind == "answer" && !roll_.answers.empty()) {
    roll_.answers[from] = std::max(roll_.answers[from], message["answer"].get<Answer>());
  } else if (kind == "call") {
    hear();
    mailbox_.send(from, {{"kind", "answer"}, {"roll", left_out_.size()}, {"answer", own_answer()}});
  } else if (kind == "verdict" && roll_.verdict.is_null()) {
    hear();
    roll_.verdict = message;
    decided_.notify_all();
  }
}

void Witness::lead(Clock::time_point now) {
  roll_.answers[mailbox_.rank()] = Answer::waiting;
  const Answer enough = roll_.timed_out ? Answer::waiting : Answer::busy;
  std::set<int> silent;
  std::set<int> lacking;
  for (int rank = 0; rank < mailbox_.size(); ++rank) {
    if (left_out_.contains(rank) || roll_.answers[rank] >= enough) continue;
    lacking.insert(rank);
    if (roll_.answers[rank] == Answer::none) silent.insert(rank);
  }
  if (!lacking.empty() && now - roll_.called < (caught_signal != 0 ? kRollAfterSignal : kRoll)) {
    if (now < roll_.next_call) return;
    roll_.next_call = now + kCallEvery;
    for (const int rank : lacking)
      mailbox_.send(rank, {{"kind", "call"}, {"roll", left_out_.size()}});
    return;
  }
  const std::set<int> absent = !mailbox_.works() ? std::set<int>()
                               : silent.empty()  ? lacking
                                                 : silent;
  roll_.verdict = {{"kind", "verdict"},       {"roll", left_out_.size()},
                   {"from", mailbox_.rank()}, {"reason", roll_.reason.substr(0, 1000)},
                   {"stopped", absent},       {"signalled", caught_signal != 0}};
  for (int copy = 0; copy < 3; ++copy) {
    for (int rank = 0; rank < mailbox_.size(); ++rank) mailbox_.send(rank, roll_.verdict);
  }
  decided_.notify_all();
}

bool Witness::give_up(const std::string& reason, bool timed_out) {
  std::unique_lock lock(mutex_);
  if (!roll_.heard) {
    roll_.reason = reason;
    roll_.timed_out = timed_out;
  }
  roll_.gave_up = true;
  // A rank that the verdict lists as stopped waits here until the launcher kills it.
  decided_.wait(lock,
                [&] { return !roll_.verdict.is_null() && !stopped().contains(mailbox_.rank()); });
  roll_.is_taken = true;
  return !stopped().empty() && roll_.verdict["signalled"] == false;
}

void Witness::go_on() {
  const std::lock_guard lock(mutex_);
  left_out_.merge(stopped());
  roll_ = {};
  roll_is_called = false;
}

void Witness::end() {
  mutex_.lock();  // Never released.
  record();
  MPI_Abort(MPI_COMM_WORLD, failed);
  std::_Exit(failed);
}

void Witness::record() {
  std::set<int> absent = stopped();
  absent.insert(left_out_.begin(), left_out_.end());
  int writer = 0;
  while (absent.contains(writer)) ++writer;
  if (writer != mailbox_.rank()) return std::this_thread::sleep_for(kForWriter);

  const bool decided = !roll_.verdict.is_null();
  const int leader = decided ? roll_.verdict["from"].get<int>() : writer;
  const std::string reason = decided ? roll_.verdict["reason"] : "another rank has failed";
  std::fprintf(stderr, "mpx-bench, rank %d: %s\n", leader, reason.c_str());
  Json all = Json::array();
  for (const int rank : absent) {
    all.push_back({{"rank", rank}, {"host", mailbox_.host(rank)}});
    std::fprintf(stderr, "mpx-bench, rank %d: rank %d on %s does not answer\n", writer, rank,
                 mailbox_.host(rank).c_str());
  }
  const int culprit = absent.empty() ? leader : *absent.begin();
  const std::string fault = results_.fail(
      {{"error", reason}, {"rank", culprit}, {"host", mailbox_.host(culprit)}, {"stopped", all}});
  if (!fault.empty()) std::fprintf(stderr, "mpx-bench: %s\n", fault.c_str());
}

}  // namespace mpx::bench
