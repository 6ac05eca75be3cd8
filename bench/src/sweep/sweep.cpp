#include "sweep/sweep.hpp"

#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <numeric>

#include "job/memory.hpp"
#include "sweep/comparison.hpp"

#include "job/report.hpp"
#include "job/timing.hpp"
#include "job/verdict.hpp"

namespace mpx::bench {
namespace {

using oracle::Collective;
using oracle::Problem;

constexpr double kMebibyte = 1 << 20;

// One placement of one size.
struct Measurement {
  double seconds = 0;
  double on_host = 0;  // With --report_cputime.
  double algbw = 0;
  double busbw = 0;
  std::optional<std::uint64_t> wrong;
  double crossing_bytes = 0;  // Of one call, from a host on average.
};

Communicator connect(Job& job, const SweepSettings& settings, MemoryMeter& meter) {
  meter.start();
  const Communicator comm = job.connect(settings.comm);
  meter.stop();
  return comm;
}

class Sweep {
 public:
  Sweep(Job& job, const SweepSettings& settings)
      : job_(job),
        settings_(settings),
        report_(job, "sweep", settings.floors),
        comm_(connect(job, settings, meter_)) {}

  bool run() {
    refuse_more_than_memory();
    print_banner();
    for (int cycle = 0; settings_.cycles == 0 || cycle < settings_.cycles; ++cycle) {
      for (const Series& series : settings_.series) {
        if (settings_.series.size() > 1) report_.print("# %s\n", name_of(series).c_str());
        for (const std::size_t bytes : settings_.sizes) run_size(series, bytes);
      }
    }
    comparison_.print(report_);
    report_.add_waits({&comm_, 1});
    const bool ok = report_.check_floors().empty() && wrong_ == 0;
    print_footer();
    report_.json()["ok"] = ok;
    report_.finish();
    return ok;
  }

 private:
  void refuse_more_than_memory() const {
    const std::size_t size = *std::max_element(settings_.sizes.begin(), settings_.sizes.end());
    double needed = 0;
    for (const Series& series : settings_.series) {
      const std::size_t in = size_of(series.dtype);
      const bool widened = settings_.compare && reduces(settings_.collective);
      const std::size_t each =
          in + size_of(series.out) + (settings_.compare ? 2 * in : 0) + (widened ? 12 : 0);
      needed = std::max(
          needed, static_cast<double>(size) / static_cast<double>(in) * static_cast<double>(each));
    }
    needed *= settings_.least_calls;
    require_memory(job_, comm_, "size " + std::to_string(size), needed, needed);
  }

  [[nodiscard]] std::string name_of(const Series& series) const {
    std::string name(to_string(series.dtype));
    if (reduces(settings_.collective)) {
      name.append(" ").append(to_string(series.op));
      if (is_float(series.dtype)) name.append(" in ").append(to_string(series.accum));
    }
    if (series.out != series.dtype) name.append(" to ").append(to_string(series.out));
    if (series.wire != Wire::exact) name.append(" on ").append(to_string(series.wire));
    return name;
  }

  [[nodiscard]] std::string all_series() const {
    std::string names;
    for (const Series& series : settings_.series)
      names += (names.empty() ? "" : " and ") + name_of(series);
    return names;
  }

  void call(const oracle::Trial& trial) {
    const auto start = [&] { latest_ = trial.call(comm_, job_.stream()); };
    if (settings_.cpu_time != 0) {
      on_host_ += time_on_host(start);
    } else {
      start();
    }
    if (settings_.blocking != 0) latest_.wait();
  }

  void run_size(const Series& series, std::size_t requested) {
    const Collective collective = settings_.collective;
    const std::size_t slices = is_sliced(collective) ? job_.size() : 1;
    const std::size_t count = requested / size_of(series.dtype) / slices;
    const std::size_t bytes = count * slices * size_of(series.dtype);
    const bool rooted = collective == Collective::broadcast;
    const std::string op(reduces(collective) ? to_string(series.op) : "none");
    Problem problem{.collective = collective,
                    .ranks = job_.size(),
                    .buffers = {{.count = count * slices,
                                 .in = series.dtype,
                                 .out = series.out,
                                 .pattern = settings_.gaussian ? oracle::Pattern::gaussian
                                                               : oracle::Pattern::uniform,
                                 .period = oracle::kPrimePeriod}},
                    .op = series.op,
                    .accum = series.accum,
                    .wire = series.wire,
                    .root = settings_.root,
                    .memory = job_.memory()};
    const bool has_in_place = size_of(series.dtype) == size_of(series.out);
    const std::optional<Measurement> apart = measure(problem, bytes);
    problem.in_place = true;
    const auto in_place = has_in_place ? std::optional(measure(problem, bytes)) : std::nullopt;

    report_.print("%12zu  %12zu  %8s  %6s  %6d", bytes, count,
                  std::string(to_string(series.dtype)).c_str(), op == "mean" ? "avg" : op.c_str(),
                  rooted ? settings_.root : -1);
    Json row = {{"size", bytes},
                {"count", count},
                {"dtype", to_string(series.dtype)},
                {"accum", reduces(collective) ? Json(to_string(series.accum)) : Json()},
                {"out_dtype", to_string(series.out)},
                {"op", op},
                {"wire", to_string(series.wire)},
                {"root", rooted ? settings_.root : -1}};
    row["out_of_place"] = print_measurement(apart);
    row["in_place"] = print_measurement(in_place);
    report_.print("\n");
    report_.add_bandwidth(name_of(series), bytes, (in_place ? in_place : apart)->busbw,
                          std::string(to_string(collective)) + " of " + std::to_string(bytes) +
                              " bytes, " + all_series());

    if (settings_.compare && bytes > 0) {
      // MPI's reduce_scatter in place leaves its result elsewhere than mpx's and NCCL's do.
      problem.in_place = has_in_place && collective != Collective::reduce_scatter;
      row["compare"] =
          comparison_.measure(job_, contender(problem, bytes), settings_, name_of(series), bytes);
    }
    report_.json()["results"].push_back(row);
  }

  Contender contender(const Problem& problem, std::size_t bytes) {
    return {"mpx",
            make_trials(problem, job_.rank(),
                        std::max<std::size_t>(calls_per_sample(bytes), settings_.least_calls)),
            [this](const oracle::Trial& trial) { call(trial); },
            /*has_result=*/true,
            /*has_deadline=*/true};
  }

  Measurement measure(const Problem& problem, std::size_t bytes) {
    const Contender own = contender(problem, bytes);
    const Counters before = comm_.counters();
    on_host_ = 0;
    meter_.start();
    const std::vector<double> times = race(job_, std::vector{own}, settings_.schedule).front();
    meter_.stop();
    latest_.wait();

    Measurement result;
    const Counters after = comm_.counters();
    result.crossing_bytes =
        job_.reduced(static_cast<double>(after.between_hosts.bytes - before.between_hosts.bytes),
                     MPI_SUM) /
        static_cast<double>((after.calls - before.calls) * count_hosts(comm_));
    result.seconds =
        std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size());
    result.on_host = job_.reduced(on_host_, MPI_SUM) /
                     static_cast<double>((after.calls - before.calls) * job_.size());
    result.algbw = static_cast<double>(bytes) / result.seconds / 1e9;
    const double share = static_cast<double>(job_.size() - 1) / job_.size();
    result.busbw = result.algbw * (problem.collective == Collective::allreduce   ? 2 * share
                                   : problem.collective == Collective::broadcast ? 1
                                                                                 : share);
    busbw_.push_back(result.busbw);

    // The first sample to be checked is the last that was timed.
    for (int check = 0; check < settings_.checks; ++check) {
      if (check > 0) take_sample(job_, own);
      oracle::Findings findings = judge(job_, own.trials->back(), latest_.found_inf());
      if (findings.mismatches > 0) findings.first = job_.whereabouts(comm_) + ", " + findings.first;
      findings = combine(job_, findings);
      if (findings.mismatches > 0 && wrong_ == 0)
        report_.print("# FAIL %s\n", findings.first.c_str());
      result.wrong = result.wrong.value_or(0) + findings.mismatches;
      wrong_ += findings.mismatches;
    }
    return result;
  }

  [[nodiscard]] Json print_measurement(const std::optional<Measurement>& m) const {
    if (!m) {
      report_.print("  %9s  %6s  %6s  %6s", "N/A", "N/A", "N/A", "N/A");
      return {};
    }
    report_.print("  %9.2f  %6.2f  %6.2f  %6s",
                  (settings_.cpu_time != 0 ? m->on_host : m->seconds) * 1e6, m->algbw, m->busbw,
                  m->wrong ? std::to_string(*m->wrong).c_str() : "N/A");
    return {{"time_us", m->seconds * 1e6},
            {"algbw", m->algbw},
            {"busbw", m->busbw},
            {"wrong", m->wrong ? Json(*m->wrong) : Json()},
            {"bytes_leaving_a_host", m->crossing_bytes}};
  }

  void print_nccl_header() const {
    report_.print(
        "# nThread 1 nGpus 1 %s warmup iters: %d iters: %d agg iters: %d validation: %d graph: "
        "0\n#\n# Using devices\n",
        settings_.steps.c_str(), settings_.schedule.warmups, settings_.schedule.iterations,
        settings_.least_calls, settings_.checks);
    const Gpu* const gpu = job_.gpu();
    const std::vector lines = job_.gather(
        "Pid " + std::to_string(getpid()) + " on " + comm_.host(job_.rank()) + " device " +
        (gpu != nullptr
             ? std::to_string(comm_.device().index) + " [" + gpu->bus() + "] " + gpu->name()
             : "0 [none] CPU"));
    for (int rank = 0; rank < job_.size(); ++rank)
      report_.print("#  Rank %2d Group  0 %s\n", rank, lines[rank].c_str());
    report_.print("#\n");
  }

  void print_banner() {
    print_nccl_header();
    report_.introduce(comm_, settings_.left_out);
    const std::string collective(to_string(settings_.collective));
    const std::string algorithm = algorithm_of(comm_);
    report_.json().update({{"collective", collective},
                           {"algorithm", algorithm},
                           {"iters", settings_.schedule.iterations},
                           {"warmup_iters", settings_.schedule.warmups}});
    report_.print(
        "# %s: %s  algorithm: %s  warmup iters: %d  iters: %d  validation: %d\n#\n",
        collective.c_str(),
        settings_.series.size() == 1 ? name_of(settings_.series[0]).c_str() : "several series",
        algorithm.c_str(), settings_.schedule.warmups, settings_.schedule.iterations,
        settings_.checks);
    report_.print("# %50s  %23s  %31s\n", "", "out-of-place", "in-place");
    const auto heading = [&](const std::array<const char*, 9>& words) {
      report_.print("# %10s  %12s  %8s  %6s  %6s", words[0], words[1], words[2], words[3],
                    words[4]);
      for (int placement = 0; placement < 2; ++placement) {
        report_.print("  %9s  %6s  %6s  %6s", words[5], words[6], words[7], words[8]);
      }
      report_.print("\n");
    };
    heading({"size", "count", "type", "redop", "root", settings_.cpu_time != 0 ? "cputime" : "time",
             "algbw", "busbw", "#wrong"});
    heading({"(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""});
  }

  void print_footer() {
    const bool metered = !job_.any(!meter_.peak_bytes());
    const auto peak = job_.reduced<std::uint64_t>(meter_.peak_bytes().value_or(0), MPI_MAX);
    report_.print("#\n# Memory a rank beyond the buffers : %.2f MiB set aside",
                  static_cast<double>(comm_.scratch_bytes()) / kMebibyte);
    if (metered)
      report_.print(", %.2f MiB peak rise in resident memory",
                    static_cast<double>(peak) / kMebibyte);
    const double busbw =
        std::accumulate(busbw_.begin(), busbw_.end(), 0.0) / static_cast<double>(busbw_.size());
    report_.print("\n# Out of bounds values : %" PRIu64 " %s\n# Avg bus bandwidth    : %.4f\n",
                  wrong_, wrong_ == 0 ? "OK" : "FAILED", busbw);
    report_.json().update({{"scratch_bytes", comm_.scratch_bytes()},
                           {"resident_rise_bytes", metered ? Json(peak) : Json()},
                           {"wrong", wrong_},
                           {"avg_busbw", busbw}});
  }

  Job& job_;
  const SweepSettings& settings_;
  Report report_;
  MemoryMeter meter_;
  Communicator comm_;
  Comparison comparison_;
  Result latest_;
  double on_host_ = 0;
  std::uint64_t wrong_ = 0;
  std::vector<double> busbw_;
};

}  // namespace

bool run_sweep(Job& job, const SweepSettings& settings) { return Sweep(job, settings).run(); }

}  // namespace mpx::bench
