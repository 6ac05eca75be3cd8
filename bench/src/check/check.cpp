#include "check/check.hpp"

#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "check/implementation.hpp"
#include "check/probe.hpp"
#include "job/progress.hpp"
#include "job/report.hpp"
#include "job/verdict.hpp"
#include "oracle/tolerance.hpp"

namespace mpx::bench {
namespace {

using oracle::Case;
using oracle::Findings;

// One case under one algorithm, over all passes.
struct Tally {
  Findings findings;
  std::optional<std::uint64_t> outside_tolerance;

  void add_outside(std::uint64_t count) {
    outside_tolerance = outside_tolerance.value_or(0) + count;
  }
};

std::vector<Communicator> connect(Job& job, const CheckSettings& settings) {
  std::vector<Communicator> comms;
  CommOptions options = settings.comm;
  for (const std::optional<Algorithm> algorithm : settings.algorithms) {
    options.algorithm = algorithm;
    comms.push_back(job.connect(options));
  }
  return comms;
}

std::string accumulator_of(const Case& subject) {
  if (!reduces(subject.collective)) return "-";
  return std::string(to_string(is_float(subject.dtype) ? subject.accum : subject.dtype));
}

class Checker {
 public:
  Checker(Job& job, CheckSettings settings)
      : job_(job),
        settings_(std::move(settings)),
        report_(job, "check", settings_.floors),
        comms_(connect(job, settings_)),
        progress_(job.is_first() && settings_.progress.value_or(on_terminal())) {
    for (const Communicator& comm : comms_)
      implementations_.emplace_back(job, settings_.impl, comm);
    std::string lack;
    std::erase_if(settings_.cases, [&](const Case& subject) {
      lack = implementations_[0].lacks(subject);
      if (!lack.empty()) settings_.left_out.insert(lack);
      return !lack.empty();
    });
    if (settings_.cases.empty()) throw UsageError(lack);
    tallies_.assign(settings_.cases.size(), std::vector<Tally>(comms_.size()));
  }

  bool run() {
    report_.introduce(comms_[0], settings_.left_out);
    const std::size_t cases = settings_.cases.size();
    const std::uint64_t least = settings_.iterations * cases;
    std::uint64_t done = 0;
    for (; done < least || job_.any(job_.is_first() && elapsed() < settings_.duration); ++done) {
      const Case& subject = settings_.cases[done % cases];
      const double by_count = static_cast<double>(done) / static_cast<double>(least);
      progress_.show(
          settings_.duration > 0 ? std::min(by_count, elapsed() / settings_.duration) : by_count,
          "pass " + std::to_string(done / cases + 1) + ": " +
              std::string(to_string(subject.collective)) + " " +
              std::string(to_string(subject.dtype)));
      run_case(subject, settings_.seed + done / cases, tallies_[done % cases]);
    }
    progress_.clear();
    report_.add_waits(comms_);
    measure_bandwidth(job_, implementations_[0], report_);
    return summarize(done / cases);
  }

 private:
  [[nodiscard]] double elapsed() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  void run_case(const Case& subject, std::uint64_t seed, std::vector<Tally>& tallies) {
    std::vector<Tally> mine(comms_.size());
    for (const oracle::Problem& problem : implementations_[0].problems(subject, seed)) {
      oracle::Trial trial(problem, job_.rank());
      for (std::size_t i = 0; i < comms_.size(); ++i) {
        const Findings findings = implementations_[i].examine(trial, seed);
        mine[i].findings.merge(findings);
        const auto loose = settings_.impl == Impl::mpx
                               ? by_mscclpp_tolerance(trial, oracle::Trial::Scope::share)
                               : findings;
        if (loose) mine[i].add_outside(loose->mismatches);
      }
    }
    for (std::size_t i = 0; i < comms_.size(); ++i) {
      const Findings all = combine(job_, mine[i].findings);
      // Printed at once, as a burn-in may be killed, and once per case, as a fault may persist.
      if (all.mismatches > 0 && tallies[i].findings.mismatches == 0) {
        progress_.clear();
        report_.print("# FAIL %s\n", all.first.c_str());
      }
      tallies[i].findings.merge(all);
      if (mine[i].outside_tolerance)
        tallies[i].add_outside(job_.reduced(*mine[i].outside_tolerance, MPI_SUM));
    }
  }

  [[nodiscard]] const char* standard() const {
    if (settings_.impl != Impl::mpx) return "within mscclpp's tolerances";
    const auto exact = [](const Case& subject) { return subject.wire == Wire::exact; };
    return std::ranges::all_of(settings_.cases, exact) ? "exact"
                                                       : "exact or within the wire's bound";
  }

  bool summarize(std::uint64_t passes) {
    report_.print("#\n# %-14s %-9s %-9s %-5s %-9s %-6s %10s %10s %11s %12s  %s\n", "collective",
                  "dtype", "accum", "wire", "algorithm", "result", "max_diff", "mean_diff",
                  "mismatches", "elements", "mscclpp");
    Json rows = Json::array();
    std::size_t failed = 0;
    for (std::size_t c = 0; c < tallies_.size(); ++c) {
      for (std::size_t i = 0; i < comms_.size(); ++i) {
        rows.push_back(print_row(settings_.cases[c], implementations_[i].name(), tallies_[c][i]));
        if (tallies_[c][i].findings.mismatches > 0) ++failed;
      }
    }
    const std::string missed = report_.check_floors();
    const bool ok = missed.empty() && failed == 0;
    // The last line starts with the cause. Wrong results take precedence over missed floors.
    const std::string cause = ok || failed > 0 ? "" : missed + ". Results: ";
    report_.print("#\n# %s: %s%zu of %zu cases %s, in %" PRIu64 " %s from seed %" PRIu64
                  " and %.1f s\n",
                  ok ? "PASSED" : "FAILED", cause.c_str(), rows.size() - failed, rows.size(),
                  standard(), passes, passes == 1 ? "pass" : "passes", settings_.seed, elapsed());
    report_.json().update({{"seed", settings_.seed},
                           {"passes", passes},
                           {"seconds", elapsed()},
                           {"ok", ok},
                           {"cases", rows}});
    report_.finish();
    return ok;
  }

  [[nodiscard]] Json print_row(const Case& subject, const std::string& route,
                               const Tally& tally) const {
    const Findings& found = tally.findings;
    const double mean =
        found.total_difference / static_cast<double>(std::max<std::uint64_t>(found.compared, 1));
    const std::string collective(to_string(subject.collective));
    const std::string dtype(to_string(subject.dtype));

    const auto& outside = tally.outside_tolerance;
    report_.print("  %-14s %-9s %-9s %-5s %-9s %-6s %10.3g %10.3g %11" PRIu64 " %12" PRIu64
                  "  %s\n",
                  collective.c_str(), dtype.c_str(), accumulator_of(subject).c_str(),
                  std::string(to_string(subject.wire)).c_str(), route.c_str(),
                  found.mismatches == 0 ? "ok" : "FAIL", found.max_difference, mean,
                  found.mismatches, found.compared,
                  !outside        ? "-"
                  : *outside == 0 ? "ok"
                                  : "FAIL");
    return {{"collective", collective},
            {"dtype", dtype},
            {"accum", reduces(subject.collective) ? Json(accumulator_of(subject)) : Json()},
            {"wire", to_string(subject.wire)},
            {"algorithm", route},
            {"ok", found.mismatches == 0},
            {"max_diff", found.max_difference},
            {"mean_diff", mean},
            {"mismatches", found.mismatches},
            {"elements", found.compared},
            {"mscclpp_ok", outside ? Json(*outside == 0) : Json()},
            {"first_failure", found.mismatches > 0 ? Json(found.first) : Json()}};
  }

  const Job& job_;
  CheckSettings settings_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Report report_;
  std::vector<Communicator> comms_;
  std::vector<Implementation> implementations_;
  Progress progress_;
  std::vector<std::vector<Tally>> tallies_;  // By case and communicator.
};

}  // namespace

bool run_check(Job& job, const CheckSettings& settings) { return Checker(job, settings).run(); }

}  // namespace mpx::bench
