#include "cli/flags.hpp"

#include <array>
#include <cmath>

namespace mpx::bench {

std::vector<DType> every_dtype() { return {all_dtypes().begin(), all_dtypes().end()}; }

std::vector<DType> every_float() {
  std::vector<DType> floats = every_dtype();
  std::erase_if(floats, [](DType dtype) { return !is_float(dtype); });
  return floats;
}

std::vector<DType> parse_accumulators(Text text, DType input) {
  if (!is_float(input) && is_word(text, "all")) return {DType::fp32};
  return parse_list(text, every_float(), [&](Text name) { return parse_accumulator(name, input); });
}

std::string refusal(const Series& series, oracle::Collective collective) {
  if (series.wire != Wire::exact) {
    const auto needs_exact = [](std::string_view what) {
      return std::string(what) + " needs the exact wire";
    };
    if (collective == oracle::Collective::broadcast) return needs_exact(to_string(collective));
    if (series.op == Op::max || series.op == Op::min) return needs_exact(to_string(series.op));
    if (!is_float(series.dtype)) return needs_exact(to_string(series.dtype));
  }
  try {
    const std::array input = {ConstBuffer{.dtype = series.dtype}};
    reduce_local(input, {.dtype = series.out}, series.op, series.accum);
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

void add_device_flag(Flags& app, CommOptions& comm) {
  app.add("--device", "NAME", "Where the buffers are: cpu, cuda, or such as cuda:1 [cpu]",
          [&](Text text) { comm.device = parse_device(text); });
}

void add_timeout_flag(Flags& app, CommOptions& comm) {
  app.add("-T,--timeout", "SECONDS",
          "The longest wait for another rank; 0 is no limit [MPX_TIMEOUT, or 600]", [&](Text text) {
            comm.timeout =
                std::chrono::duration<double>(text == "0" ? INFINITY : parse_seconds(text));
          });
}

void add_floor_flags(Flags& app, Floors& floors) {
  add_whole(app, "--expect-ranks", "Fail with fewer ranks", floors.ranks, 1, kMostIterations);
  add_whole(app, "--expect-hosts", "Fail with fewer hosts", floors.hosts, 1, kMostIterations);
  app.add("--min-busbw", "GBPS", "Fail with less bus bandwidth at the largest size, in GB/s",
          [&](Text text) { floors.busbw = parse_above(text, 0); });
  app.add("--baseline-share", "X",
          "The fraction of the baseline's bandwidth that is required [0.8]",
          [&](Text text) { floors.baseline_share = parse_above(text, 0); });
}

void add_whole(Flags& app, Text names, Text help, int& field, int least, std::uint64_t most) {
  app.add(names, "N", help, [&field, least, most](Text text) {
    field = static_cast<int>(parse_whole(text, least, most));
  });
}

void add_schedule_flags(Flags& app, Schedule& schedule) {
  add_whole(app, "-n,--iters", "Timed samples [20]", schedule.iterations, 1, kMostIterations);
  add_whole(app, "-w,--warmup_iters", "Samples before those [5]", schedule.warmups, 0,
            kMostIterations);
}

void add_algorithm_flag(Flags& app, CommOptions& comm) {
  app.add("--algorithm", "NAME",
          "auto, shm, doubling, direct, two_level or peer [MPX_ALGORITHM, or auto]",
          [&](Text text) { comm.algorithm = parse_algorithm(text); });
}

void add_wire_flag(Flags& app, std::vector<Wire>& wires, Text usual) {
  app.add("--wire", "LIST", "exact, bf16, fp16, mxfp8, fp8, int8 or all [" + usual + "]",
          [&](Text text) {
            wires =
                parse_list(text, std::vector(all_wires().begin(), all_wires().end()), parse_wire);
          });
}

}  // namespace mpx::bench
