#include "cli.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <limits>

#include "job.hpp"
#include "mpx/mpx.hpp"
#include "values.hpp"

namespace mpx::bench {
namespace {

using oracle::Collective;
using Text = const std::string&;

constexpr std::uint64_t kMostIterations = 100'000'000;

// Adds a flag with a value. As in nccl-tests, a flag that is repeated keeps its last value.
CLI::Option* add(CLI::App& app, Text names, Text kind, Text help, std::function<void(Text)> take) {
  const auto checked = [take = std::move(take), flag = names.substr(names.find("--"))](Text text) {
    try {
      take(text);
    } catch (const std::exception& error) {
      throw UsageError(flag.substr(0, flag.find(',')) + ": " + error.what());
    }
  };
  return app.add_option_function<std::string>(names, checked, help)->type_name(kind)->take_last();
}

// The values in a list with commas between them. `all` stands for `every`.
template <class Value, class Parse>
std::vector<Value> parse_list(Text text, const std::vector<Value>& every, const Parse& parse) {
  if (is_word(text, "all") && !every.empty()) return every;
  std::vector<Value> values;
  for (std::size_t begin = 0, end = 0; end != std::string::npos; begin = end + 1) {
    end = text.find(',', begin);
    const Value value = parse(text.substr(begin, end - begin));
    if (std::find(values.begin(), values.end(), value) == values.end()) values.push_back(value);
  }
  return values;
}

std::vector<DType> every_dtype() { return {all_dtypes().begin(), all_dtypes().end()}; }

std::vector<DType> parse_accumulators(Text text, DType input) {
  if (!is_float(input) && is_word(text, "all")) return {DType::fp32};
  std::vector<DType> floats = every_dtype();
  std::erase_if(floats, [](DType dtype) { return !is_float(dtype); });
  return parse_list(text, floats, [&](Text name) { return parse_accumulator(name, input); });
}

// Why the library would refuse these types and this op, or nothing.
std::string refusal(const Series& series) {
  try {
    const std::array input = {ConstBuffer{.dtype = series.dtype}};
    reduce_local(input, {.dtype = series.out}, series.op, series.accum);
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

void add_run_flags(CLI::App& app, CommOptions& comm, std::string& json_path) {
  add(app, "--device", "NAME", "Where the buffers are: cpu, cuda, or such as cuda:1 [cpu]",
      [&](Text text) { comm.device = parse_device(text); });
  add(app, "-T,--timeout", "SECONDS",
      "The longest wait for another rank; 0 is no limit [MPX_TIMEOUT, or 600]", [&](Text text) {
        comm.timeout = std::chrono::duration<double>(text == "0" ? INFINITY : parse_seconds(text));
      });
  add(app, "-J,--output_file,--json", "FILE", "Also write the results as JSON", [&](Text text) {
    if (text.empty()) throw std::invalid_argument("the file's name is empty");
    json_path = text;
  });
}

void add_whole(CLI::App& app, Text names, Text help, int& field, int least, std::uint64_t most) {
  add(app, names, "N", help, [&field, least, most](Text text) {
    field = static_cast<int>(parse_whole(text, least, most));
  });
}

void add_schedule_flags(CLI::App& app, Schedule& schedule) {
  add_whole(app, "-n,--iters", "Timed samples [20]", schedule.iterations, 1, kMostIterations);
  add_whole(app, "-w,--warmup_iters", "Samples before those [5]", schedule.warmups, 0,
            kMostIterations);
}

void add_algorithm_flag(CLI::App& app, CommOptions& comm) {
  add(app, "--algorithm", "NAME", "auto, shm, doubling or direct [MPX_ALGORITHM, or auto]",
      [&](Text text) { comm.algorithm = parse_algorithm(text); });
}

class SweepFlags {
 public:
  SweepFlags(CLI::App& app, int ranks) {
    add(app, "--collective", "NAME",
        "allreduce, reduce_scatter, allgather or broadcast [allreduce]",
        [&](Text text) { settings_.collective = parse_collective(text); });
    auto* least = add(app, "-b,--minbytes", "SIZE", "The first size [8]",
                      [&](Text text) { least_ = parse_size(text); });
    auto* most = add(app, "-e,--maxbytes", "SIZE", "The last size [64M]",
                     [&](Text text) { most_ = parse_size(text); });
    auto* factor = add(app, "-f,--stepfactor", "N", "Multiply the size by this at each step [2]",
                       [&](Text text) { factor_ = parse_whole(text, 1, 1024); });
    auto* step = add(app, "-i,--stepbytes", "SIZE", "Add this at each step, unless -f is above 1",
                     [&](Text text) { step_ = parse_size(text); });
    add(app, "--sizes", "LIST", "Run just these sizes, such as 1K,64K,1M", [&](Text text) {
      settings_.sizes = parse_list<std::size_t>(text, {}, parse_size);
    })->excludes(least, most, factor, step);
    add(app, "-d,--datatype,--dtype", "LIST", "The input's types, or all [bf16]",
        [&](Text text) { dtypes_ = parse_list(text, every_dtype(), parse_dtype); });
    add(app, "--accum,--accum-type", "LIST", "The accumulator's types, native, fp8 or all [fp32]",
        [&](Text text) { parse_accumulators(accum_ = text, DType::fp32); });
    add(app, "--out-dtype", "NAME", "The output's type [the input's]",
        [&](Text text) { out_ = parse_dtype(text); });
    add(app, "-o,--op", "LIST", "sum, avg, max, min or all [sum]", [&](Text text) {
      ops_ = parse_list<Op>(text, {Op::sum, Op::mean, Op::max, Op::min}, parse_op);
    });
    add_whole(app, "-r,--root", "The root of a broadcast [0]", settings_.root, 0, ranks - 1);
    add_schedule_flags(app, settings_.schedule);
    add_whole(app, "-c,--check", "Samples whose results are checked [1]", settings_.checks, 0,
              kMostIterations);
    add(app, "-a,--average", "N",
        "Report rank 0's time (0), or the mean (1), least (2) or most (3) [1]", [&](Text text) {
          settings_.schedule.average = static_cast<Average>(parse_whole(text, 0, 3));
        });
    app.add_flag("--compare", settings_.compare,
                 "Also time MPI or NCCL, and a copy, interleaved with mpx");
    add_algorithm_flag(app, settings_.comm);
    add_run_flags(app, settings_.comm, settings_.json_path);
    add_whole(app, "-g,--ngpus", "For scripts written for nccl-tests; must be 1", ignored_, 1, 1);
    add_whole(app, "-t,--nthreads", "Likewise; must be 1", ignored_, 1, 1);
    add_whole(app, "-G,--cudagraph", "Likewise; must be 0", ignored_, 0, 0);
  }

  SweepSettings finish() {
    if (settings_.sizes.empty()) list_sizes();
    if (!reduces(settings_.collective)) {
      ops_ = {Op::sum};
      accum_ = "fp32";
    }
    // Of several combinations, those that do not exist are left out.
    std::string fault;
    for (const DType dtype : dtypes_) {
      for (const DType accum : parse_accumulators(accum_, dtype)) {
        for (const Op op : ops_) {
          const Series series{dtype, accum, out_.value_or(dtype), op};
          fault = refusal(series);
          if (fault.empty()) settings_.series.push_back(series);
          if (!fault.empty()) settings_.left_out.insert(fault);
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
  int ignored_ = 0;
};

class CheckFlags {
 public:
  explicit CheckFlags(CLI::App& app) {
    add(app, "--collective", "LIST", "allreduce, reduce_scatter, allgather, broadcast [all]",
        [&](Text text) { collectives_ = parse_list(text, collectives_, parse_collective); });
    add(app, "-d,--dtype,--datatype", "LIST", "The input's types [all]",
        [&](Text text) { dtypes_ = parse_list(text, every_dtype(), parse_dtype); });
    add(app, "--accum,--accum-type", "LIST", "The accumulator's types, native or fp8 [all]",
        [&](Text text) { parse_accumulators(accum_ = text, DType::fp32); });
    // The automatic choice is shared memory wherever that can run.
    const std::vector<std::optional<Algorithm>> every = {Algorithm::automatic, Algorithm::doubling,
                                                         Algorithm::direct};
    const char* const forced = std::getenv("MPX_ALGORITHM");
    settings_.algorithms = forced != nullptr && *forced != '\0' ? decltype(every)(1) : every;
    add(app, "--algorithm", "LIST", "auto, shm, doubling, direct [MPX_ALGORITHM, or all]",
        [this, every](Text text) {
          settings_.algorithms = parse_list(text, every, parse_algorithm);
        });
    add(app, "-n,--iters", "N", "Passes over the cases, each with new data and sizes [1]",
        [&](Text text) { settings_.iterations = parse_whole(text, 1, kMostIterations); });
    add(app, "--seed", "N", "The first pass's seed; each later one adds 1 [0]", [&](Text text) {
      settings_.seed = parse_whole(text, 0, std::numeric_limits<std::uint64_t>::max());
    });
    add(app, "--duration", "TIME", "Go on for at least this long, such as 90, 10m or 2h",
        [&](Text text) { settings_.duration = parse_seconds(text); });
    app.add_flag_function(
        "--progress,!--no-progress", [&](std::int64_t count) { settings_.progress = count > 0; },
        "Show progress on standard error [on a terminal]");
    add_run_flags(app, settings_.comm, settings_.json_path);
  }

  CheckSettings finish() {
    std::string fault;
    for (const Collective collective : collectives_) {
      for (const DType dtype : dtypes_) {
        for (const DType accum : parse_accumulators(reduces(collective) ? accum_ : "fp32", dtype)) {
          fault = refusal({dtype, accum, dtype, Op::sum});
          if (fault.empty()) settings_.cases.push_back({collective, dtype, accum});
          if (!fault.empty()) settings_.left_out.insert(fault);
        }
      }
    }
    if (settings_.cases.empty()) throw UsageError(fault);
    return settings_;
  }

 private:
  CheckSettings settings_;
  std::vector<Collective> collectives_{oracle::all_collectives().begin(),
                                       oracle::all_collectives().end()};
  std::vector<DType> dtypes_ = every_dtype();
  std::string accum_ = "all";
};

class StepFlags {
 public:
  explicit StepFlags(CLI::App& app) {
    add(app, "--model", "LIST", "flat, split (the same as many tensors), gpt2 or all [all]",
        [&](Text text) {
          names_ = parse_list(text, names_, [](Text name) {
            for (const char* known : {"flat", "split", "gpt2"}) {
              if (is_word(name, known)) return std::string(known);
            }
            throw std::invalid_argument("unknown model '" + name +
                                        "'; use one of: flat, split, gpt2");
          });
        });
    add(app, "--parameters", "SIZE", "In flat and split, in powers of 1024 [16M]", [&](Text text) {
      parameters_ = parse_size(text);
      if (parameters_ == 0) throw std::invalid_argument("there must be at least one");
    });
    add_whole(app, "--tensors", "In split [2000]", tensors_, 1, 1'000'000);
    add(app, "-d,--dtype,--datatype", "NAME", "Of weights and gradients: bf16, fp16 or fp32 [bf16]",
        [&](Text text) {
          settings_.dtype = parse_dtype(text);
          if (!is_float(settings_.dtype) || size_of(settings_.dtype) == 1)
            throw std::invalid_argument("weights are bf16, fp16 or fp32");
        });
    add(app, "--state", "NAME", "fp32, bf16, fp16, fp8, hif8 or mxfp8 [fp8]",
        [&](Text text) { settings_.state = parse_state_format(text); });
    add(app, "--checkpoint", "DIR", "Also save and load, in a temporary folder inside DIR",
        [&](Text text) {
          if (text.empty()) throw std::invalid_argument("the directory's name is empty");
          settings_.checkpoint = text;
        });
    add_schedule_flags(app, settings_.schedule);
    add_algorithm_flag(app, settings_.comm);
    add_run_flags(app, settings_.comm, settings_.json_path);
  }

  StepSettings finish() {
    for (const Model& model :
         {flat_model(parameters_), split_model(parameters_, tensors_), gpt2_model()}) {
      if (std::count(names_.begin(), names_.end(), model.name) != 0)
        settings_.models.push_back(model);
    }
    return settings_;
  }

 private:
  StepSettings settings_;
  std::vector<std::string> names_ = {"flat", "split", "gpt2"};
  std::size_t parameters_ = std::size_t{16} << 20;
  int tensors_ = 2000;
};

}  // namespace

Command parse_command(int argc, const char* const* argv, int ranks) {
  CLI::App app(
      "Times mpx's collectives over a range of sizes, and checks their results.\n"
      "Run it under mpirun.",
      "mpx-bench");
  app.set_version_flag("--version", "mpx-bench " + std::string(version()));
  SweepFlags sweep(app, ranks);
  CLI::App& check_app =
      *app.add_subcommand("check", "Test every collective, type and algorithm for exact bits");
  CheckFlags check(check_app);
  StepFlags step(*app.add_subcommand("step", "Time a whole step of the sharded optimizer"));
  app.require_subcommand(0, 1);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return Notice{app.help()};
  } catch (const CLI::CallForVersion& request) {
    return Notice{request.what() + std::string("\n")};
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what() + std::string(" (see --help)"));
  }
  if (app.get_subcommands().empty()) return sweep.finish();
  if (!app.parse_order().empty()) {
    throw UsageError(app.parse_order().front()->get_name() + " stands before '" +
                     app.get_subcommands().front()->get_name() + "'; put its flags after it");
  }
  return check_app.parsed() ? Command(check.finish()) : Command(step.finish());
}

}  // namespace mpx::bench
