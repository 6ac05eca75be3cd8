#include "calls/calls.hpp"

#include <barrier>
#include <chrono>
#include <cstdio>
#include <future>
#include <string>
#include <vector>

#include "calls/primitives.hpp"
#include "data/array.hpp"
#include "job/median.hpp"
#include "mpx/mpx.hpp"
#include "oracle/thread_network.hpp"

namespace mpx::bench {
namespace {

constexpr double kGoalSeconds = 15e-6;
constexpr int kCallsInRow = 20;  // Few enough that CUDA's queue never fills and blocks the host.

struct CallTimes {
  double on_host = 0;
  double on_device = 0;
};

// Every sample starts with an idle GPU, after meet().
CallTimes measure(
    Gpu& gpu, int samples, const std::function<void()>& call,
    const std::function<void()>& meet = [] {}) {
  std::vector<double> on_host;
  std::vector<double> on_device;
  for (int sample = -1; sample < samples; ++sample) {
    meet();
    std::chrono::duration<double> queueing{};
    const double seconds = gpu.time([&] {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < kCallsInRow; ++i) call();
      queueing = std::chrono::steady_clock::now() - start;
    });
    if (sample < 0) continue;
    on_host.push_back(queueing.count() / kCallsInRow);
    on_device.push_back(seconds / kCallsInRow);
  }
  return {median(on_host), median(on_device)};
}

void print(const std::string& call, const CallTimes& times, bool has_goal = false) {
  std::printf("  %-58s %10.1f %10.1f  %s\n", call.c_str(), times.on_host * 1e6,
              times.on_device * 1e6,
              !has_goal                       ? "-"
              : times.on_host <= kGoalSeconds ? "met"
                                              : "missed");
  std::fflush(stdout);
}

// Memory is allocated and freed only while no kernel waits, since that can wait for the whole GPU.
void time_allreduces(const Device& device, int ranks, bool checked, std::size_t most_bytes,
                     int samples) {
  oracle::ThreadNetwork network(ranks);
  std::barrier meet(ranks);
  const auto run_rank = [&](int rank) {
    const std::unique_ptr<std::barrier<>, void (*)(std::barrier<>*)> leave(
        &meet, [](std::barrier<>* others) { others->arrive_and_drop(); });
    const std::unique_ptr<Gpu> gpu = open_gpu(device);
    const Array data(most_bytes / 2, DType::bf16, gpu.get());
    meet.arrive_and_wait();
    const Communicator comm(network.transport(rank), {.timeout = std::chrono::seconds(60),
                                                      .algorithm = Algorithm::peer,
                                                      .device = device,
                                                      .check_arguments = checked});
    for (std::size_t bytes = std::size_t{4} << 10; bytes <= most_bytes; bytes *= 16) {
      const CallTimes times = measure(
          *gpu, samples,
          [&] { comm.allreduce(data.part(0, bytes / 2), {.stream = gpu->stream()}); },
          [&] { meet.arrive_and_wait(); });
      comm.barrier({gpu->stream()}).wait();  // It throws if any of them failed.
      if (rank != 0) continue;
      print("allreduce of " + std::to_string(bytes >> 10) + " KiB on " + std::to_string(ranks) +
                (checked ? " ranks" : " ranks, check_arguments off"),
            times, /*has_goal=*/true);
    }
    meet.arrive_and_wait();
  };
  std::vector<std::future<void>> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    threads.push_back(std::async(std::launch::async, run_rank, rank));
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace

void time_calls(const Device& device, std::size_t most_bytes, int samples) {
  std::printf(
      "#\n# Medians for a call among %d in a row. The ranks are threads on this one GPU, so its "
      "times\n# are not those of NVLink. The goal is %.0f us of the host's time.\n"
      "# %-58s %10s %10s  %s\n",
      kCallsInRow, kGoalSeconds * 1e6, "call", "host (us)", "GPU (us)", "goal");
  {
    const std::unique_ptr<Gpu> gpu = open_gpu(device);
    const Array from(1024, DType::uint8, gpu.get());
    const Array to(1024, DType::uint8, gpu.get());
    print("an empty kernel", measure(*gpu, samples, [&] { launch_nothing(gpu->stream()); }));
    for (const bool blocking : {true, false}) {
      print(blocking ? "NCCL group to itself, blocking" : "NCCL group to itself, as mpx makes one",
            measure(*gpu, samples,
                    nccl_group_to_self(from.all(), to.all(), gpu->stream(), blocking)));
    }
  }
  for (const int ranks : {1, 2, 8}) {
    for (const bool checked : {true, false}) {
      if (ranks > 1 || checked) time_allreduces(device, ranks, checked, most_bytes, samples);
    }
  }
}

}  // namespace mpx::bench
