#include "cli/flags.hpp"
#include "job/job.hpp"

namespace mpx::bench {
namespace {

std::string steps_text(std::size_t least, std::size_t most, const std::string& step) {
  return "minBytes " + std::to_string(least) + " maxBytes " + std::to_string(most) +
         " step: " + step;
}

class SweepFlags {
 public:
  SweepFlags(Flags& app, int ranks) {
    app.add("--collective", "NAME", "allreduce, reduce_scatter, allgather or broadcast [allreduce]",
            [&](Text text) { settings_.collective = parse_collective(text); });
    app.add("-b,--minbytes", "SIZE", "The first size [8]",
            [&](Text text) { least_ = parse_size(text); });
    app.add("-e,--maxbytes", "SIZE", "The last size [64M]",
            [&](Text text) { most_ = parse_size(text); });
    app.add("-f,--stepfactor", "N", "Multiply the size by this at each step [2]",
            [&](Text text) { factor_ = parse_whole(text, 1, 1024); });
    app.add("-i,--stepbytes", "SIZE", "Add this at each step, unless -f is above 1",
            [&](Text text) { step_ = parse_size(text); });
    app.add("--sizes", "LIST", "Run just these sizes, such as 1K,64K,1M",
            [&](Text text) { settings_.sizes = parse_list<std::size_t>(text, {}, parse_size); });
    app.exclude("--sizes", {"--minbytes", "--maxbytes", "--stepfactor", "--stepbytes"});
    app.add("-d,--datatype,--dtype", "LIST", "The input's types, or all [bf16]",
            [&](Text text) { dtypes_ = parse_list(text, every_dtype(), parse_dtype); });
    app.add("--accum,--accum-type", "LIST", "The accumulator's types, native, fp8 or all [fp32]",
            [&](Text text) { parse_accumulators(accum_ = text, DType::fp32); });
    app.add("--out-dtype", "NAME", "The output's type [the input's]",
            [&](Text text) { out_ = parse_dtype(text); });
    app.add("-o,--op", "LIST", "sum, avg, max, min or all [sum]", [&](Text text) {
      ops_ = parse_list<Op>(text, {Op::sum, Op::mean, Op::max, Op::min}, parse_op);
    });
    add_wire_flag(app, wires_, "exact");
    add_whole(app, "-r,--root", "The root of a broadcast [0]", settings_.root, 0, ranks - 1);
    add_schedule_flags(app, settings_.schedule);
    add_whole(app, "-c,--check", "Samples whose results are checked [1]", settings_.checks, 0,
              kMostIterations);
    app.add("-a,--average", "N",
            "Report rank 0's time (0), or the mean (1), least (2) or most (3) [1]", [&](Text text) {
              settings_.schedule.average = static_cast<Average>(parse_whole(text, 0, 3));
            });
    app.add_switch("--compare", "Also time MPI or NCCL, and a copy, interleaved with mpx",
                   [&](bool on) { settings_.compare = on; });
    app.add_switch("--gaussian",
                   "Use Gaussian data, which compresses like gradients, instead of uniform",
                   [&](bool on) { settings_.gaussian = on; });
    add_algorithm_flag(app, settings_.comm);
    add_device_flag(app, settings_.comm);
    add_timeout_flag(app, settings_.comm);
    add_floor_flags(app, settings_.floors);
    add_whole(app, "-m,--agg_iters", "Minimum calls per sample [1]", settings_.least_calls, 1,
              1024);
    add_whole(app, "-N,--run_cycles", "Times to run the sweep; 0 repeats until interrupted [1]",
              settings_.cycles, 0, kMostIterations);
    add_whole(app, "-z,--blocking", "With 1, wait for each call on a GPU before the next [0]",
              settings_.blocking, 0, 1);
    add_whole(app, "-C,--report_cputime", "With 1, print each call's host time [0]",
              settings_.cpu_time, 0, 1);
    add_whole(app, "-g,--ngpus", "For scripts written for nccl-tests; must be 1", ignored_, 1, 1);
    add_whole(app, "-t,--nthreads", "Likewise; must be 1", ignored_, 1, 1);
    add_whole(app, "-G,--cudagraph", "Likewise; must be 0", ignored_, 0, 0);
    add_whole(app, "-p,--parallel_init", "Likewise; has no effect", ignored_, 0, 1);
    add_whole(app, "-R,--local_register", "Likewise; has no effect", ignored_, 0, 2);
  }

  SweepSettings finish() {
    if (settings_.sizes.empty()) list_sizes();
    if (settings_.steps.empty()) {
      const auto [least, most] = std::ranges::minmax(settings_.sizes);
      settings_.steps = steps_text(least, most, "0(bytes)");
    }
    if (!reduces(settings_.collective)) {
      ops_ = {Op::sum};
      accum_ = "fp32";
    }
    // Of several combinations, those that do not exist are left out.
    std::string fault;
    for (const DType dtype : dtypes_) {
      for (const DType accum : parse_accumulators(accum_, dtype)) {
        for (const Op op : ops_) {
          for (const Wire wire : wires_) {
            const Series series{dtype, accum, out_.value_or(dtype), op, wire};
            fault = refusal(series, settings_.collective);
            if (fault.empty()) settings_.series.push_back(series);
            if (!fault.empty()) settings_.left_out.insert(fault);
          }
        }
      }
    }
    if (settings_.series.empty()) throw UsageError(fault);
    return settings_;
  }

 private:
  void list_sizes() {
    const std::size_t most = most_.value_or(std::max(least_.value_or(0), std::size_t{64} << 20));
    const std::size_t least = least_.value_or(std::min<std::size_t>(8, most));
    if (least > most) {
      throw UsageError("--minbytes " + std::to_string(least) + " is more than --maxbytes " +
                       std::to_string(most));
    }
    const std::size_t factor = factor_.value_or(step_ ? 1 : 2);
    const std::size_t step = step_.value_or(std::size_t{1} << 20);
    if (factor == 1 && least < most && (step == 0 || (most - least) / step > 1'000'000)) {
      throw UsageError("--stepbytes " + std::to_string(step) + " gives more than a million sizes");
    }
    settings_.steps = steps_text(
        least, most,
        factor > 1 ? std::to_string(factor) + "(factor)" : std::to_string(step) + "(bytes)");
    for (std::size_t size = least; size <= most;) {
      settings_.sizes.push_back(size);
      size = std::max(size + 1, factor > 1 ? size * factor : size + step);
    }
  }

  SweepSettings settings_;
  std::optional<std::size_t> least_, most_, factor_, step_;
  std::vector<DType> dtypes_ = {DType::bf16};
  std::string accum_ = "fp32";
  std::optional<DType> out_;
  std::vector<Op> ops_ = {Op::sum};
  std::vector<Wire> wires_ = {Wire::exact};
  int ignored_ = 0;
};

}  // namespace

Finisher add_sweep_flags(Flags& app, int ranks) {
  return [flags = std::make_shared<SweepFlags>(app, ranks)] { return flags->finish(); };
}

}  // namespace mpx::bench
