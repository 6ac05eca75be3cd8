#include <algorithm>
#include <utility>

#include "kernels/cuda/decide.hpp"
#include "kernels/cuda/jobs.hpp"
#include "kernels/update.hpp"
#include "reduce/cuda/runtime.hpp"

namespace mpx::detail {
namespace gpu {
namespace {

Update job_of(const Holding& part, const Coefficients& coefficients) {
  Update job{.master = part.master,
             .gradient = static_cast<const std::byte*>(part.gradient),
             .weights = static_cast<std::byte*>(part.weights.data),
             .count = part.count,
             .coefficients = coefficients,
             .weight_type = part.weights.dtype,
             .gradient_type = part.gradient_type,
             .has_remainder = part.has_remainder};
  for (std::size_t i = 0; i < part.moment_count; ++i) {
    job.codes[i] = part.moments[i].codes;
    job.scales[i] = part.moments[i].scales;
  }
  return job;
}

// Neighbouring parts in one format share a launch.
class CudaUpdater final : public DeviceUpdater {
 public:
  explicit CudaUpdater(int device) : device_(device) {
    const OnDevice on(device_);
    for (const Kernel& kernel : {refresh_kernel(), powers_kernel(), open_kernel(), decide_kernel()})
      kernel.load();
    for (const StateFormat format : all_state_formats()) {
      for (const bool amsgrad : {false, true}) update_kernel(format, amsgrad).load();
    }
  }

  void update(const Holding& part, const Coefficients& coefficients, Stream stream) override {
    add_update(part, job_of(part, coefficients), {}, stream);
  }

  void update_as_decided(const Holding& held, const Part& part, const Decision& decision,
                         Stream stream) override {
    Update job = job_of(held, {});
    job.parameter = static_cast<std::uint32_t>(part.parameter);
    job.first = static_cast<std::uint32_t>(part.first);
    add_update(held, job, decision, stream);
  }

  void open(const Opening& opening, Stream stream) override {
    const OnDevice on(device_);
    open_kernel().launch(&opening, 1, stream);
  }

  void decide(const Decision& decision, std::span<const SteppedParameter> parameters,
              Stream stream) override {
    const OnDevice on(device_);
    Deciding next = {decision};
    for (const auto& [index, seed, hyperparameters] : parameters) {
      auto group = static_cast<std::uint32_t>(
          std::find(next.groups.begin(), next.groups.begin() + next.group_count, hyperparameters) -
          next.groups.begin());
      if (group == next.groups.size() || next.entry_count == next.entries.size()) {
        decide_kernel().launch(&next, 1, stream);
        next.is_first = false;
        group = next.group_count = next.entry_count = 0;
      }
      next.groups[group] = hyperparameters;
      next.group_count = std::max(next.group_count, group + 1);
      next.entries[next.entry_count++] = {seed, static_cast<std::uint32_t>(index), group};
    }
    decide_kernel().launch(&next, 1, stream);
  }

  void refresh_master(const Holding& part, Stream stream) override {
    if (part.has_whole_master()) add(refresh_kernel(), job_of(part, {}), kThreads, stream);
  }

  void add_powers(const Holding& part, bool squares, ExactSum* sum, Stream stream) override {
    add(powers_kernel(), job_of(part, {}), kThreads, stream);
    updates_.sum = sum;
    updates_.squares = squares;
  }

  void flush() override {
    if (updates_.table.count == 0) return;
    const Updates waiting = updates_;
    updates_.table.count = 0;
    const OnDevice on(device_);
    constexpr unsigned kFewBlocks = 2048;
    kernel_.launch(&waiting, waiting.table.tiles(), stream_, threads_,
                   kernel_.function == powers_kernel().function ? kFewBlocks : kMostBlocks);
  }

 private:
  void add_update(const Holding& part, const Update& job, const Decision& decision, Stream stream) {
    const BlockFormat& first = part.moments[kFirst].format;
    if (std::exchange(format_, part.format) != part.format) flush();
    add(update_kernel(part.format, part.moment_count > kMaximum), job,
        threads_for_blocks_of(first.block_size), stream);
    updates_.first = first;
    updates_.second = part.moments[kSecond].format;
    updates_.verdict = decision.verdict;
    updates_.coefficients = decision.coefficients;
  }

  void add(const Kernel& kernel, const Update& job, unsigned threads, Stream stream) {
    if (kernel.function != kernel_.function || updates_.table.full()) flush();
    kernel_ = kernel;
    threads_ = threads;
    stream_ = stream;
    updates_.table.add(job, tiles_of(job.count, std::size_t{threads} * kRun));
  }

  int device_;
  StateFormat format_ = StateFormat::fp32;
  Kernel kernel_;
  unsigned threads_ = kThreads;
  Stream stream_;
  Updates updates_ = {};
};

}  // namespace
}  // namespace gpu

std::unique_ptr<DeviceUpdater> make_device_updater(int device) {
  return std::make_unique<gpu::CudaUpdater>(device);
}

}  // namespace mpx::detail
