// After an allreduce every rank has the same wrong value, and all have waited for the slowest. So
// the ranks are tested in small groups: each alone, each host alone, and pairs of hosts.
#include "check/locate.hpp"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <list>
#include <map>
#include <numeric>

#include "check/blame.hpp"
#include "check/probe.hpp"
#include "job/report.hpp"
#include "oracle/wire_bound.hpp"

namespace mpx::bench {
namespace {

// Enough partners to tell a bad host among several bad ones, however many hosts there are.
constexpr int kMostRounds = 5;

enum class Fault : std::uint8_t { corrupts, slow };
constexpr std::array kFaults = {Fault::corrupts, Fault::slow};

struct Finding {
  Fault fault;
  std::vector<int> hosts;  // Two if it may be either, or the link between them.
  std::vector<int> ranks;  // If it is narrower than a host.
};

double lower_median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

class Locator {
 public:
  Locator(Job& job, const CheckSettings& settings)
      : job_(job),
        settings_(settings),
        report_(job, "locate", settings.floors),
        world_(job.connect(settings.comm)),
        devices_(job.size()) {
    hosts_ = oracle::ranks_by_host(world_);
    host_of_.resize(job.size());
    for (int host = 0; host < std::ssize(hosts_); ++host) {
      for (const int rank : hosts_[host]) host_of_[rank] = host;
    }
    if (job.gpu() != nullptr) devices_[job.rank()] = world_.device().index;
    job.reduce(devices_, MPI_MAX);
  }

  bool run() {
    report_.introduce(world_, settings_.left_out);
    report_.print("# The time is the least of an allreduce of %zu bytes.\n#\n", probe_bytes(job_));
    report_.print("# %-10s %-6s %11s %12s  %s\n", "test", "result", "mismatches", "time (us)",
                  "of");
    test_ranks();
    test_hosts();
    test_pairs();
    measure_bandwidth(job_, Implementation(job_, settings_.impl, world_), report_);
    return conclude();
  }

 private:
  // A test with its verdicts.
  struct Test {
    Group group;
    ProbeResult result;
    bool slow = false;

    [[nodiscard]] bool has(Fault fault) const {
      return fault == Fault::slow ? slow : result.mismatches > 0;
    }
  };

  std::vector<Test> measure(const std::vector<Group>& groups) {
    std::vector<Test> tests;
    for (ProbeResult& result : probe(job_, world_, settings_, groups))
      tests.push_back({groups[tests.size()], std::move(result)});
    return tests;
  }

  // A group that seems slow is timed again alone, since other groups may have slowed it.
  void judge_speed(Test& test, double usual) {
    const auto too_long = [&] { return test.result.seconds > settings_.slow_ratio * usual; };
    if (too_long()) {
      CheckSettings timing_only = settings_;
      timing_only.cases.clear();
      const double again = probe(job_, world_, timing_only, {test.group})[0].seconds;
      test.result.seconds = std::min(test.result.seconds, again);
    }
    test.slow = too_long();
  }

  // Each group is compared with those of its size.
  std::vector<Test> test_alone(const char* kind, const std::vector<Group>& groups) {
    std::vector<Test> tests = measure(groups);
    std::map<std::size_t, std::vector<double>> times;
    for (const Test& test : tests) times[test.group.size()].push_back(test.result.seconds);
    for (Test& test : tests) {
      judge_speed(test, lower_median(times[test.group.size()]));
      print(kind, test);
    }
    return tests;
  }

  // Rounds of pairs of `members`. A pair is compared with the best that a typical member does.
  std::array<Blame, 2> test_in_pairs(const char* kind, const std::vector<Group>& members) {
    std::vector<Pair> pairs;
    std::vector<Test> tests;
    std::vector<double> best(members.size(), INFINITY);
    for (const std::vector<Pair>& round :
         tournament(static_cast<int>(members.size()), kMostRounds)) {
      std::vector<Group> groups;
      for (const auto& [first, second] : round) {
        Group& both = groups.emplace_back(members[first]);
        both.insert(both.end(), members[second].begin(), members[second].end());
      }
      std::ranges::copy(round, std::back_inserter(pairs));
      std::ranges::move(measure(groups), std::back_inserter(tests));
    }
    for (std::size_t i = 0; i < tests.size(); ++i) {
      for (const int member : {pairs[i].first, pairs[i].second})
        best[member] = std::min(best[member], tests[i].result.seconds);
    }
    std::array<std::vector<PairResult>, 2> results;
    for (std::size_t i = 0; i < tests.size(); ++i) {
      judge_speed(tests[i], lower_median(best));
      print(kind, tests[i]);
      for (const Fault fault : kFaults)
        results[static_cast<int>(fault)].push_back({pairs[i], tests[i].has(fault)});
    }
    return {blame(results[0]), blame(results[1])};
  }

  static std::vector<Group> each_alone(const Group& ranks) {
    std::vector<Group> groups;
    for (const int rank : ranks) groups.push_back({rank});
    return groups;
  }

  void test_ranks() {
    Group all(job_.size());
    std::iota(all.begin(), all.end(), 0);
    for (const Test& test : test_alone("rank", each_alone(all))) {
      for (const Fault fault : kFaults) {
        if (test.has(fault)) add(fault, host_of_[test.group[0]], test.group);
      }
    }
  }

  void test_hosts() {
    std::vector<Group> groups = hosts_;
    std::erase_if(groups, [](const Group& group) { return group.size() == 1; });
    for (const Test& test : test_alone("host", groups)) {
      const int host = host_of_[test.group[0]];
      const auto is_new = [&](Fault fault) { return test.has(fault) && !is_known(fault, host); };
      if (std::ranges::none_of(kFaults, is_new)) continue;
      const std::array<Blame, 2> blames = test_in_pairs("rank pair", each_alone(test.group));
      for (const Fault fault : kFaults) {
        Group ranks;
        for (const int index : blames[static_cast<int>(fault)].members)
          ranks.push_back(test.group[index]);
        if (is_new(fault)) add(fault, host, ranks);
      }
    }
  }

  void test_pairs() {
    const std::array<Blame, 2> blames = test_in_pairs("host pair", hosts_);
    std::vector<int> bad;
    for (const Blame& verdict : blames) std::ranges::copy(verdict.members, std::back_inserter(bad));
    for (const Finding& finding : findings_) bad.push_back(finding.hosts[0]);
    for (const Fault fault : kFaults) {
      const Blame& verdict = blames[static_cast<int>(fault)];
      for (const int host : verdict.members) {
        if (!is_known(fault, host)) add(fault, host, ranks_behind(fault, host, bad));
      }
      for (const auto& [first, second] : verdict.pairs) {
        if (!is_known(fault, first) && !is_known(fault, second))
          findings_.push_back({fault, {first, second}, {}});
      }
    }
  }

  // Which ranks of a host fail with a rank of a good one, one after another. None if all do.
  Group ranks_behind(Fault fault, int host, const std::vector<int>& bad) {
    int good = 0;
    while (std::ranges::count(bad, good) != 0) ++good;
    if (hosts_[host].size() == 1 || good == std::ssize(hosts_)) return {};
    std::vector<Test> tests;
    double best = INFINITY;
    for (const int rank : hosts_[host]) {
      const int partner = hosts_[good][tests.size() % hosts_[good].size()];
      best = std::min(best, tests.emplace_back(measure({{rank, partner}})[0]).result.seconds);
    }
    Group ranks;
    for (Test& test : tests) {
      judge_speed(test, best);
      print("rank pair", test);
      if (test.has(fault)) ranks.push_back(test.group[0]);
    }
    return ranks.size() == tests.size() ? Group() : ranks;
  }

  void add(Fault fault, int host, const Group& ranks) {
    findings_.push_back({fault, {host}, ranks});
  }

  [[nodiscard]] bool is_known(Fault fault, int host) const {
    return std::ranges::any_of(findings_, [&](const Finding& finding) {
      return finding.fault == fault && finding.hosts == std::vector{host};
    });
  }

  [[nodiscard]] const std::string& name_of(int host) const { return world_.host(hosts_[host][0]); }

  [[nodiscard]] std::string device_of(int rank) const {
    return job_.gpu() != nullptr ? "cuda:" + std::to_string(devices_[rank]) : "cpu";
  }

  [[nodiscard]] std::string place_of(int rank) const {
    return "rank " + std::to_string(job_.in_run(rank)) + " on " + world_.host(rank) +
           (job_.gpu() != nullptr ? " (" + device_of(rank) + ")" : "");
  }

  [[nodiscard]] Group in_run(Group ranks) const {
    for (int& rank : ranks) rank = job_.in_run(rank);
    return ranks;
  }

  void print(std::string_view kind, const Test& test) {
    std::string members;
    std::vector<std::string> hosts;
    for (const int rank : test.group) {
      if (hosts.empty() || hosts.back() != world_.host(rank)) hosts.push_back(world_.host(rank));
      const bool whole_hosts = kind.starts_with("host");
      if (whole_hosts && rank != hosts_[host_of_[rank]][0]) continue;
      members +=
          (members.empty() ? "" : " + ") + (whole_hosts ? world_.host(rank) : place_of(rank));
    }
    const auto& [mismatches, seconds, first] = test.result;
    report_.print("  %-10s %-6s %11" PRIu64 " %12.1f  %s\n", std::string(kind).c_str(),
                  mismatches > 0 ? "FAIL"
                  : test.slow    ? "SLOW"
                                 : "ok",
                  mismatches, seconds * 1e6, members.c_str());
    if (mismatches > 0) report_.print("# FAIL %s\n", first.c_str());
    report_.json()["tests"].push_back({{"test", kind},
                                       {"ranks", in_run(test.group)},
                                       {"hosts", hosts},
                                       {"mismatches", mismatches},
                                       {"time_us", seconds * 1e6},
                                       {"slow", test.slow},
                                       {"first_failure", mismatches > 0 ? Json(first) : Json()}});
  }

  bool conclude() {
    report_.print("#\n");
    if (hosts_.size() < 3)
      report_.print("# It takes three hosts to tell which of a pair is at fault, or slow.\n");
    Json list = Json::array();
    for (const auto& [fault, hosts, ranks] : findings_) {
      Json& entry = list.emplace_back(Json{{"fault", fault == Fault::slow ? "slow" : "corrupts"},
                                           {"hosts", Json::array()},
                                           {"ranks", in_run(ranks)},
                                           {"devices", Json::array()}});
      for (const int host : hosts) entry["hosts"].push_back(name_of(host));
      std::string who = hosts.size() == 2 ? "host " + name_of(hosts[0]) + ", host " +
                                                name_of(hosts[1]) + " or the link between them"
                        : ranks.empty() ? "host " + name_of(hosts[0])
                                        : "";
      for (const int rank : ranks) {
        entry["devices"].push_back(device_of(rank));
        who += (who.empty() ? "" : ", ") + place_of(rank);
      }
      entry["text"] = (fault == Fault::slow ? "SLOW: " : "CORRUPTS DATA: ") + who;
    }
    for (const int rank : job_.witness().left_out()) {
      const std::string host = job_.witness().mailbox().host(rank);
      list.push_back({{"fault", "stopped"},
                      {"hosts", {host}},
                      {"ranks", {rank}},
                      {"devices", Json::array()},
                      {"text", "STOPPED: rank " + std::to_string(rank) + " on " + host}});
    }
    for (const Json& entry : list)
      report_.print("# %s\n", entry["text"].get<std::string>().c_str());
    const std::string missed = report_.check_floors();
    const bool ok = missed.empty() && list.empty();
    if (ok) report_.print("# PASSED: no host or device corrupts data or is slow\n");
    if (!ok && list.empty()) report_.print("# FAILED: %s\n", missed.c_str());
    report_.json().update({{"seed", settings_.seed}, {"ok", ok}, {"findings", list}});
    report_.finish();
    return ok;
  }

  Job& job_;
  const CheckSettings& settings_;
  Report report_;
  Communicator world_;
  std::vector<std::uint64_t> devices_;  // By rank, as is the next.
  std::vector<int> host_of_;
  std::vector<Group> hosts_;
  std::vector<Finding> findings_;
};

}  // namespace

// After a stall, the ranks that are left start again.
bool run_locate(Job& job, const CheckSettings& settings) {
  Witness& witness = job.witness();
  for (std::list<Job> survivors;;) {
    try {
      return Locator(survivors.empty() ? job : survivors.back(), settings).run();
    } catch (const std::exception& error) {
      if (reaches_every_rank(error)) throw;
      if (!witness.give_up(error.what(), is_timeout(error))) witness.end();
    }
    witness.go_on();
    const std::set<int> stopped = witness.left_out();
    Group rest(job.size());
    std::iota(rest.begin(), rest.end(), 0);
    std::erase_if(rest, [&](int rank) { return stopped.contains(rank); });
    if (!survivors.emplace_back(job, nullptr, rest).is_first()) continue;
    std::FILE* const text = witness.results().text();
    for (const int rank : stopped)
      std::fprintf(text, "# rank %d on %s has stopped.\n", rank,
                   witness.mailbox().host(rank).c_str());
    std::fprintf(text, "# The %zu that are left start again.\n", rest.size());
    std::fflush(text);
  }
}

}  // namespace mpx::bench
