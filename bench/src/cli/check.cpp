#include <cstdlib>
#include <limits>

#include "cli/flags.hpp"
#include "job/job.hpp"
#include "oracle/tolerance.hpp"

namespace mpx::bench {
namespace {

using oracle::Collective;

std::vector<Collective> every_collective() {
  return {oracle::all_collectives().begin(), oracle::all_collectives().end()};
}

Impl parse_impl(Text text) {
  if (is_word(text, "mpx")) return Impl::mpx;
  if (is_word(text, "mpi")) return Impl::mpi;
  if (is_word(text, "nccl")) return Impl::nccl;
  throw std::invalid_argument("unknown implementation '" + text + "'; use one of: mpx, mpi, nccl");
}

class CheckFlags {
 public:
  explicit CheckFlags(Flags& app) {
    app.add(
        "--collective", "LIST", "allreduce, reduce_scatter, allgather, broadcast [all]",
        [&](Text text) { collectives_ = parse_list(text, every_collective(), parse_collective); });
    app.add("-d,--dtype,--datatype", "LIST", "The input's types [all]",
            [&](Text text) { dtypes_ = parse_list(text, every_dtype(), parse_dtype); });
    app.add("--accum,--accum-type", "LIST", "The accumulator's types, native or fp8 [all]",
            [&](Text text) { parse_accumulators(accum_.emplace(text), DType::fp32); });
    add_wire_flag(app, wires_, "exact");
    app.add(
        "--algorithm", "LIST",
        "auto, shm, doubling, direct, two_level, peer or all "
        "[MPX_ALGORITHM, or auto,doubling,direct]",
        [&](Text text) {
          settings_.algorithms = parse_list<std::optional<Algorithm>>(
              text,
              {Algorithm::automatic, Algorithm::doubling, Algorithm::direct, Algorithm::two_level},
              parse_algorithm);
        });
    app.add("--impl", "NAME",
            "Whose allreduce: mpx, or under mscclpp's tolerances mpi or nccl [mpx]",
            [&](Text text) { settings_.impl = parse_impl(text); });
    app.add_switch("--locate", "Test hosts alone and in pairs, and name those that are bad or slow",
                   [&](bool on) { settings_.locate = on; });
    app.add("--slow-ratio", "X", "With --locate, slow is this many times the usual time [2]",
            [&](Text text) { slow_ratio_ = parse_above(text, 1); });
    app.add("-n,--iters", "N", "Passes over the cases, each with new data and sizes [1]",
            [&](Text text) { settings_.iterations = parse_whole(text, 1, kMostIterations); });
    app.add("--seed", "N", "The first pass's seed; each later one adds 1 [0]", [&](Text text) {
      settings_.seed = parse_whole(text, 0, std::numeric_limits<std::uint64_t>::max());
    });
    app.add("--duration", "TIME", "Go on for at least this long, such as 90, 10m or 2h",
            [&](Text text) { settings_.duration = parse_seconds(text); });
    app.exclude("--locate", {"--duration"});
    app.add_switch("--progress,!--no-progress", "Show progress on standard error [on a terminal]",
                   [&](bool on) { settings_.progress = on; });
    add_device_flag(app, settings_.comm);
    add_timeout_flag(app, settings_.comm);
    add_floor_flags(app, settings_.floors);
  }

  CheckSettings finish() {
    if (slow_ratio_ && !settings_.locate) throw UsageError("--slow-ratio needs --locate");
    settings_.slow_ratio = slow_ratio_.value_or(settings_.slow_ratio);
    choose_device();
    choose_algorithms();
    // Locating runs the cases many times over, and another library has only its own sum.
    const bool own = settings_.impl == Impl::mpx;
    if (collectives_.empty())
      collectives_ =
          own && !settings_.locate ? every_collective() : std::vector{Collective::allreduce};
    if (dtypes_.empty())
      dtypes_ = settings_.locate ? std::vector{DType::fp32, own ? DType::bf16 : DType::int32}
                                 : every_dtype();
    const std::string accum = accum_.value_or(!own ? "native" : settings_.locate ? "fp32" : "all");
    for (const Collective collective : collectives_) {
      for (const DType dtype : dtypes_) {
        for (const DType type : parse_accumulators(reduces(collective) ? accum : "fp32", dtype)) {
          for (const Wire wire : wires_) add_case({collective, dtype, type, wire});
        }
      }
    }
    if (settings_.cases.empty()) throw UsageError(fault_);
    return settings_;
  }

 private:
  void choose_device() {
    const bool on_gpu = settings_.comm.device.memory() == Memory::device;
    if (settings_.impl == Impl::mpi && on_gpu)
      throw UsageError("--impl mpi takes host buffers; leave out --device");
    if (settings_.impl == Impl::nccl && !on_gpu) settings_.comm.device = Device::cuda();
  }

  void choose_algorithms() {
    const bool single = settings_.locate || settings_.impl != Impl::mpx;
    if (settings_.impl != Impl::mpx && !settings_.algorithms.empty())
      throw UsageError("--algorithm is mpx's own; leave it out with --impl");
    if (single && settings_.algorithms.size() > 1) throw UsageError("--locate takes one algorithm");
    if (!settings_.algorithms.empty()) return;
    // The automatic choice is shared memory on one host, and hierarchical on several.
    const char* const forced = std::getenv("MPX_ALGORITHM");
    settings_.algorithms = {std::nullopt};
    if (!single && (forced == nullptr || *forced == '\0'))
      settings_.algorithms = {Algorithm::automatic, Algorithm::doubling, Algorithm::direct};
  }

  void add_case(const oracle::Case& subject) {
    const auto& [collective, dtype, accum, wire] = subject;
    fault_ = refusal({dtype, accum, dtype, Op::sum, wire}, collective);
    if (settings_.impl != Impl::mpx) {
      if (!oracle::has_mscclpp_tolerance(dtype, accum))
        fault_ = "mscclpp has no tolerance for " + std::string(to_string(dtype));
      if (collective != Collective::allreduce || accum != dtype || wire != Wire::exact)
        fault_ = "--impl judges an allreduce in the input's own type, on the exact wire";
    }
    if (fault_.empty()) settings_.cases.push_back(subject);
    if (!fault_.empty()) settings_.left_out.insert(fault_);
  }

  CheckSettings settings_;
  std::vector<Collective> collectives_;
  std::vector<DType> dtypes_;
  std::optional<std::string> accum_;
  std::vector<Wire> wires_ = {Wire::exact};
  std::optional<double> slow_ratio_;
  std::string fault_;  // Why the latest case does not exist.
};

}  // namespace

Finisher add_check_flags(Flags& app, int /*ranks*/) {
  return [flags = std::make_shared<CheckFlags>(app)] { return flags->finish(); };
}

}  // namespace mpx::bench
