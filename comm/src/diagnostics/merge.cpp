// What the ranks' dumps say together.
//
// A rank is an outlier if its call of some number is not the most common one. It has fallen
// behind if another waits for it, and it is not waiting itself. A rank that is stuck outside mpx
// dumps nothing, so it is known only from the others.
#include <ctime>
#include <set>

#include "diagnostics/dump.hpp"
#include "mpx/diagnostics.hpp"
#include "reduce/json.hpp"
#include "topology/group.hpp"

namespace mpx {
namespace detail {
namespace {

constexpr std::size_t kMostFindings = 8;  // Of each kind.
constexpr std::size_t kShownRuns = 6;

const Dump::Run* run_of(const Dump& dump, std::uint64_t call) {
  const auto found = std::ranges::lower_bound(dump.runs, call, {}, &Dump::Run::last);
  return found != dump.runs.end() && found->first <= call ? &*found : nullptr;
}

std::uint64_t last_call(const Dump& dump) { return dump.runs.empty() ? 0 : dump.runs.back().last; }

std::string call_in(const Dump& dump, std::uint64_t call) {
  const Dump::Run* const run = run_of(dump, call);
  return "call #" + std::to_string(call) + (run != nullptr ? ", " + run->call : "");
}

std::string time_text(double seconds) {
  const auto time = static_cast<std::time_t>(std::clamp(seconds, 0.0, 1e11));
  std::tm parts{};
  std::array<char, 32> text{};
  return {text.data(),
          std::strftime(text.data(), text.size(), "%F %T UTC", gmtime_r(&time, &parts))};
}

// The dumps of one communicator.
class Merge {
 public:
  Merge(const std::vector<Dump>& every, const Dump& newest) : every_(every), newest_(newest) {
    group_.hosts.resize(newest.ranks);
    group_.job_ranks.assign(newest.ranks, -1);
    const auto note = [&](int rank, const Dump::Place& place) {
      group_.hosts[rank] = place.host;
      group_.job_ranks[rank] = place.job_rank;
    };
    for (const Dump& dump : every) {
      if (dump.communicator != newest.communicator) continue;
      if (dump.ranks != newest.ranks)
        bad_format("the dumps of communicator " + id_text(dump.communicator) + " differ in size");
      if (!dumps_.emplace(dump.rank, &dump).second) continue;  // An older copy.
      note(dump.rank, dump.place);
      if (!is_waiting(dump)) continue;
      for (const auto& [rank, place] : dump.wait->late) {
        note(rank, place);
        waiting_for_[rank].push_back(&dump);
      }
    }
  }

  void add_to(HistoryReport& report) {
    find_mismatches();
    find_stragglers();
    list_errors();
    report.text += "Communicator " + id_text(newest_.communicator) + ", dumps of " +
                   std::to_string(dumps_.size()) + " of " + std::to_string(newest_.ranks) +
                   " ranks, the last at " + time_text(newest_.time) +
                   (text_.empty() ? ": their calls agree, and none waits\n" : "\n");
    if (text_.empty()) return;
    list_calls();
    report.text += text_ + "\n";
    report.found_fault = true;
  }

 private:
  void say(const std::string& line) { text_.append("  ").append(line).append("\n"); }

  // A rank that is still waiting dumps again each time its wait doubles, so an older dump is stale.
  [[nodiscard]] bool is_waiting(const Dump& dump) const {
    constexpr double kSlack = 1;
    return dump.wait && (!dump.error.empty() ||
                         newest_.time < dump.wait->since + 2.2 * dump.wait->seconds + kSlack);
  }

  void find_mismatches() {
    std::set<std::uint64_t> changes;
    for (const auto& [rank, dump] : dumps_) {
      for (const Dump::Run& run : dump->runs) changes.insert(run.first);
    }
    std::size_t found = 0;
    for (const std::uint64_t call : changes) {
      std::vector<std::optional<std::uint64_t>> arguments(newest_.ranks);
      std::vector<std::string> calls(newest_.ranks);
      for (const auto& [rank, dump] : dumps_) {
        const Dump::Run* const run = run_of(*dump, call);
        if (run == nullptr || run->arguments == 0) continue;
        arguments[rank] = run->arguments;
        calls[rank] = run->call;
      }
      const std::vector<int> outliers = outlier_ranks(arguments);
      if (outliers.empty()) continue;
      if (found++ == kMostFindings) return say("More calls differ after that.");
      if (focus_ == 0) focus_ = call;
      const bool tie =
          std::ssize(outliers) + std::count(arguments.begin(), arguments.end(), std::nullopt) ==
          newest_.ranks;
      say((tie ? "The ranks made different calls"
               : group_.locate(outliers) + " made a different call") +
          " at call #" + std::to_string(call) + ":");
      const std::set<std::string> kinds(calls.begin(), calls.end());
      say(std::string("  ")
              .append(faults_by_rank(calls))
              .append(kinds.size() - kinds.count("") == 1 ? ", with options that differ" : ""));
    }
  }

  // Whether another rank timed out on this one, which arrived in the second half of that wait.
  [[nodiscard]] bool came_late(const Dump& dump) const {
    return std::ranges::any_of(waiting_for_.at(dump.rank), [&](const Dump* other) {
      return dump.wait && other->wait && !other->error.empty() &&
             dump.wait->since > other->wait->since + other->wait->seconds / 2;
    });
  }

  void find_stragglers() {
    std::vector<int> absent;
    std::vector<int> late;
    std::vector<int> waiting;
    const Dump* longest = nullptr;
    double seconds = 0;
    for (const auto& [rank, others] : waiting_for_) {
      const auto own = dumps_.find(rank);
      if (own == dumps_.end() || !is_waiting(*own->second)) {
        absent.push_back(rank);
      } else if (came_late(*own->second)) {
        late.push_back(rank);
      }
    }
    std::uint64_t call = 0;
    for (const auto& [rank, dump] : dumps_) {
      if (!dump->wait || !is_waiting(*dump)) continue;
      waiting.push_back(rank);
      if (longest != nullptr && dump->wait->seconds <= seconds) continue;
      longest = dump;
      seconds = dump->wait->seconds;
      call = dump->wait->call;
    }
    if (longest == nullptr) return;
    if (focus_ == 0) focus_ = call;

    const std::vector<int>& behind = absent.empty() ? late : absent;
    if (behind.empty()) {
      say("No rank fell behind, but they wait for each other in " + call_in(*longest, call) + ".");
      if (text_.find(" at call #") == std::string::npos)
        say("  Suspect the network between them, a GPU that is stuck, or a rank that has just "
            "frozen.");
    } else {
      say(group_.locate(behind) + " fell behind at " + call_in(*longest, call) + ".");
    }
    for (std::size_t i = 0; i < std::min(behind.size(), kMostFindings); ++i)
      say(std::string("  ")
              .append(rank_list({&behind[i], 1}))
              .append(whereabouts(behind[i], call)));
    std::erase_if(waiting, [&](int rank) { return std::ranges::binary_search(behind, rank); });
    say(std::string("  ")
            .append(rank_list(waiting))
            .append(" waited, for up to ")
            .append(seconds_text(seconds))
            .append("."));
  }

  // What a rank was doing while the others waited for it in `call`.
  [[nodiscard]] std::string whereabouts(int rank, std::uint64_t call) const {
    const auto found = dumps_.find(rank);
    if (found == dumps_.end()) {
      return " left no dump: it is busy or stuck outside mpx, is dead, or has only just begun to "
             "wait.";
    }
    const Dump& own = *found->second;
    if (own.wait && !is_waiting(own)) {
      return " fell silent in " + call_in(own, own.wait->call) + ", after " + time_text(own.time) +
             ": it is frozen or dead.";
    }
    for (const Dump& other : every_) {
      if (other.communicator == own.communicator || !other.wait || other.pid != own.pid ||
          other.place.host != own.place.host)
        continue;
      return " was waiting on communicator " + id_text(other.communicator) + " instead, in " +
             call_in(other, other.wait->call) + ".";
    }
    const std::uint64_t last = last_call(own);
    if (last >= call && !own.wait && own.error.empty())
      return " had made that call, and was not waiting at " + time_text(own.time) + ".";
    if (last >= call) return " made that call too late.";
    return (last == 0 ? " had made no call" : " had come as far as " + call_in(own, last) + ",") +
           " at " + time_text(own.time) + ".";
  }

  // The first that was dumped is the likeliest cause of the others.
  void list_errors() {
    const Dump* first = nullptr;
    std::vector<int> failed;
    for (const auto& [rank, dump] : dumps_) {
      if (dump->error.empty()) continue;
      failed.push_back(rank);
      if (first == nullptr || dump->time < first->time) first = dump;
    }
    if (first == nullptr) return;
    say(rank_list(failed) + " had an error. That of " + group_.locate(first->rank) + " is:");
    say(std::string("  ").append(first->error));
  }

  // Up to the first finding, as the rank that has come furthest saw them.
  void list_calls() {
    std::vector<const Dump::Run*> before;
    const Dump* source = &newest_;
    for (const auto& [rank, dump] : dumps_) {
      if (last_call(*dump) > last_call(*source)) source = dump;
    }
    const std::uint64_t end = focus_ != 0 ? focus_ : last_call(*source) + 1;
    for (const Dump::Run& run : source->runs) {
      if (run.first < end) before.push_back(&run);
    }
    if (!before.empty()) say("The calls before that:");
    for (std::size_t i = before.size() - std::min(before.size(), kShownRuns); i < before.size();
         ++i) {
      const std::uint64_t last = std::min(before[i]->last, end - 1);
      std::string line = std::string("  #").append(std::to_string(before[i]->first));
      if (last != before[i]->first) line.append(" to #").append(std::to_string(last));
      say(line.append(": ").append(before[i]->call));
    }
  }

  const std::vector<Dump>& every_;
  const Dump& newest_;
  Group group_;
  std::map<int, const Dump*> dumps_;                     // By rank.
  std::map<int, std::vector<const Dump*>> waiting_for_;  // By the rank that they wait for.
  std::uint64_t focus_ = 0;                              // The call of the first finding.
  std::string text_;
};

}  // namespace
}  // namespace detail

HistoryReport merge_history(const std::vector<std::filesystem::path>& paths) {
  std::vector<detail::Dump> dumps = detail::read_dumps(paths);
  if (dumps.empty()) {
    throw Error(ErrorCode::file,
                "there is no dump; a job writes them to MPX_HISTORY_DIR after a long wait, a "
                "failure or a mismatch");
  }
  std::ranges::sort(dumps, std::greater(), &detail::Dump::time);
  HistoryReport report;
  std::set<std::uint64_t> seen;
  for (const detail::Dump& dump : dumps) {
    if (seen.insert(dump.communicator).second) detail::Merge(dumps, dump).add_to(report);
  }
  return report;
}

}  // namespace mpx
