// mpx-kernel-bench: how fast each kernel moves its bytes on one GPU, beside a device-to-device
// copy, and what a small call costs. It needs no MPI.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <stdexcept>

#include "calls/calls.hpp"
#include "data/array.hpp"
#include "data/values.hpp"
#include "job/median.hpp"
#include "mpx/mpx.hpp"
#include "oracle/thread_network.hpp"

namespace mpx::bench {
namespace {

constexpr const char* kUsage =
    "usage: mpx-kernel-bench [ELEMENTS [SAMPLES]]    by default 128M and 15\n";
constexpr std::size_t kMostCallBytes = std::size_t{16} << 20;
constexpr double kGoal = 0.85;
constexpr int kCallsInSample = 4;  // So that all but the first launch is hidden behind a kernel.

std::string name(DType dtype) { return std::string(to_string(dtype)); }

class KernelBench {
 public:
  KernelBench(std::size_t count, int samples) : count_(count), samples_(samples) {}

  void run() {
    std::printf(
        "# mpx-kernel-bench %s  GPU: %s  elements: %zu  samples: %d\n"
        "# Bytes are those read and written. The share is the median of a kernel's rate over that "
        "of a\n"
        "# copy, which runs in turn with it. The goal is %.0f%% for the fused sums and for AdamW.\n"
        "# %-36s %10s %10s %10s %7s  %s\n",
        std::string(version()).c_str(), gpu_->name().c_str(), count_, samples_, kGoal * 100,
        "kernel", "time (us)", "GB/s", "copy GB/s", "share", "goal");
    using enum DType;
    for (const std::size_t sources : {2, 8}) {
      for (const DType in : {bf16, fp16, fp32, e4m3fn, e5m2})
        sum(sources, in, fp32, in, /*has_goal=*/true);
      sum(sources, bf16, fp32, fp32, /*has_goal=*/true);
    }
    sum(1, fp32, fp32, bf16, /*has_goal=*/true);
    sum(2, bf16, bf16, bf16, /*has_goal=*/false);
    sum(2, hif8, fp32, hif8, /*has_goal=*/false);
    sum(16, bf16, fp32, bf16, /*has_goal=*/false);
    for (const StateFormat state : all_state_formats()) adamw(state);
    passes();
    time_calls(comm_.device(), std::min(2 * count_, kMostCallBytes), samples_);
  }

 private:
  Array filled(DType dtype, std::uint64_t seed) {
    Array array(count_, dtype, gpu_.get());
    array.fill(seed, 1);
    return array;
  }

  double seconds_per_call(const std::function<void()>& call) {
    return gpu_->time([&] {
      for (int i = 0; i < kCallsInSample; ++i) call();
    }) / kCallsInSample;
  }

  // `sample` gives the seconds in which `bytes` were moved.
  void report(const std::string& kernel, std::size_t bytes, bool has_goal,
              const std::function<double()>& sample) {
    std::vector<double> rates;
    std::vector<double> copy_rates;
    for (int i = -2; i < samples_; ++i) {
      const double copy = seconds_per_call(
          [&] { gpu_->copy(copy_to_.all().data, copy_from_.all().data, copy_from_.bytes()); });
      const double own = sample();
      if (i < 0) continue;
      copy_rates.push_back(2 * static_cast<double>(copy_from_.bytes()) / copy / 1e9);
      rates.push_back(static_cast<double>(bytes) / own / 1e9);
    }
    const double share = median_ratio(rates, copy_rates);
    std::printf("  %-36s %10.1f %10.1f %10.1f %6.1f%%  %s\n", kernel.c_str(),
                static_cast<double>(bytes) / median(rates) / 1e3, median(rates), median(copy_rates),
                share * 100,
                !has_goal        ? "-"
                : share >= kGoal ? "met"
                                 : "missed");
    std::fflush(stdout);
  }

  void report_calls(const std::string& kernel, std::size_t bytes, bool has_goal,
                    const std::function<void()>& call) {
    report(kernel, bytes, has_goal, [&] { return seconds_per_call(call); });
  }

  void sum(std::size_t sources, DType in, DType accum, DType out, bool has_goal) {
    std::deque<Array> arrays;
    std::vector<Buffer> inputs(sources);
    for (Buffer& input : inputs) input = arrays.emplace_back(filled(in, arrays.size())).all();
    const Array output(count_, out, gpu_.get());
    report_calls("sum of " + std::to_string(sources) + " " + name(in) + " in " + name(accum) +
                     " to " + name(out),
                 sources * arrays[0].bytes() + output.bytes(), has_goal,
                 [&] { reduce_local(inputs, output.all(), Op::sum, accum, 1, {gpu_->stream()}); });
  }

  void adamw(StateFormat state) {
    const Array weights = filled(DType::bf16, 0);
    const Array gradients = filled(DType::bf16, 1);
    ShardedAdamW adam(comm_, {{"weights", weights.all(), gradients.all()}}, {.state = state});
    const AdamWMemory held = adam.memory();
    report("AdamW on bf16 with " + std::string(to_string(state)) + " state",
           held.gradients + 2 * (held.moments + held.master + weights.bytes()), /*has_goal=*/true,
           [&] {
             if (!adam.step(gpu_->stream()).applied())
               throw std::runtime_error("a step was skipped");
             return adam.times().update.count();
           });
  }

  void passes() {
    const BlockFormat format;
    const Array values = filled(DType::bf16, 0);
    const Array codes(count_, format.dtype, gpu_.get());
    const Array scales(block_count(format, count_), DType::fp32, gpu_.get());
    const std::size_t bytes = values.bytes() + codes.bytes();
    const Stream stream = gpu_->stream();
    Fp8Scaler fp8(comm_);
    report_calls("norm of bf16, with its wait", values.bytes(), false,
                 [&] { grad_norm(comm_, std::array{values.all()}, {.stream = stream}); });
    report_calls("cast of bf16 to e4m3fn, with amax", bytes, false,
                 [&] { fp8.cast("x", TensorRole::forward, values.all(), codes.all(), {stream}); });
    report_calls("quantize bf16 to e4m3fn", bytes + scales.bytes(), false,
                 [&] { quantize(values.all(), format, codes.all(), scales.all(), {stream}); });
    report_calls("dequantize e4m3fn to bf16", bytes + scales.bytes(), false,
                 [&] { dequantize(codes.all(), scales.all(), format, values.all(), {stream}); });
  }

  std::size_t count_;
  int samples_;
  oracle::ThreadNetwork alone_{1};
  Communicator comm_{alone_.transport(0), {.device = Device::cuda()}};
  std::unique_ptr<Gpu> gpu_ = open_gpu(comm_.device());
  Array copy_from_ = filled(DType::fp32, 0);
  Array copy_to_{count_, DType::fp32, gpu_.get()};
};

}  // namespace
}  // namespace mpx::bench

int main(int argc, char** argv) {
  using namespace mpx::bench;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words == std::vector<std::string>{"--help"}) return std::fputs(kUsage, stdout) < 0 ? 1 : 0;
  // So that the streams of ranks that wait for each other do not share a queue.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  try {
    if (words.size() > 2) throw std::invalid_argument("there are too many arguments");
    const std::size_t count = parse_size(words.empty() ? "128M" : words[0]);
    if (count == 0) throw std::invalid_argument("there must be at least one element");
    KernelBench(count,
                static_cast<int>(parse_whole(words.size() < 2 ? "15" : words[1], 1, 1'000'000)))
        .run();
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "mpx-kernel-bench: %s\n%s", error.what(), kUsage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "mpx-kernel-bench: %s\n", error.what());
    return 3;
  }
  return 0;
}
