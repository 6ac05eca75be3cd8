// All ranks as one cooperative launch on one GPU. Their blocks are sure to run at once, and it is
// the only form of the protocol that a profiler or a sanitizer can take, since those run one kernel
// at a time.
#include <deque>

#include "device/all_ranks.hpp"
#include "device/peer_problems.hpp"
#include "device/streams.hpp"
#include "oracle/device_memory.hpp"
#include "peer/plan.hpp"
#include "support/expectations.hpp"

namespace mpx::test {
namespace {

using detail::PeerLaunch;
using detail::StatusData;

class OneLaunch : public testing::TestWithParam<int> {
 protected:
  OneLaunch() {
    oracle::use_device(0);
    int resident = 0;
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel_.function,
                                                             detail::gpu::kThreads, 0));
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, 0));
    const auto ranks = static_cast<unsigned>(GetParam());
    shape_ = {ranks, std::min(16U, properties.multiProcessorCount / ranks), 512};
    check_cuda(cudaMallocManaged(reinterpret_cast<void**>(&launches_), ranks * sizeof(PeerLaunch),
                                 cudaMemAttachGlobal));

    PeerLaunch common = {.heartbeat = heartbeat_->on_device, .shape = shape_};
    for (unsigned rank = 0; rank < ranks; ++rank) common.regions[rank] = allocate(shape_.bytes());
    for (common.rank = 0; common.rank < ranks; ++common.rank) {
      common.guard = reinterpret_cast<StatusData*>(allocate(2 * sizeof(StatusData)));
      common.report.result = common.guard + 1;
      launches_[common.rank] = common;
    }
  }
  ~OneLaunch() override { cudaFree(launches_); }

  void expect_all_right(const oracle::Problem& problem) {
    std::deque<oracle::Trial> trials;
    for (int rank = 0; rank < problem.ranks; ++rank)
      ASSERT_TRUE(plan(trials.emplace_back(problem, rank), rank));
    cudaLaunchAttribute cooperative = {};
    cooperative.id = cudaLaunchAttributeCooperative;
    cooperative.val.cooperative = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(launches_[0].blocks(), shape_.ranks);
    config.blockDim = dim3(detail::gpu::kThreads);
    config.attrs = &cooperative;
    config.numAttrs = 1;
    check_cuda(kernel_.start(kernel_.function, config, static_cast<const void*>(&launches_)));
    check_cuda(cudaStreamSynchronize(nullptr));
    for (int rank = 0; rank < problem.ranks; ++rank) {
      StatusData status;
      oracle::download(&status, launches_[rank].report.result, sizeof status);
      EXPECT_EQ(status.failed, 0);
      expect_right(trials[rank], status.found_inf != 0);
    }
  }

 private:
  std::byte* allocate(std::size_t bytes) {
    return memory_.emplace_back(kernels_->allocate(bytes)).get();
  }

  // Returns whether the call is one launch.
  bool plan(const oracle::Trial& trial, int rank) {
    const oracle::Problem& problem = trial.problem();
    detail::Call call(rank, problem.ranks);
    call.assign(
        {.collective = static_cast<detail::Collective>(static_cast<int>(problem.collective) + 1),
         .inputs = std::span(&trial.input(0), problem.buffers.size()),
         .outputs = std::span(&trial.output(0), problem.buffers.size()),
         .op = problem.op,
         .accum = problem.accum,
         .scale = problem.scale,
         .root = problem.root,
         .check_inf = problem.check_inf});
    return detail::PeerPlan(call, shape_, 2048).next(launches_[rank]);
  }

  detail::gpu::Kernel kernel_ = all_ranks_kernel();
  std::unique_ptr<detail::DeviceKernels> kernels_ = detail::make_device_kernels(0);
  std::shared_ptr<detail::Heartbeat> heartbeat_ = kernels_->allocate_heartbeat();
  std::vector<std::shared_ptr<std::byte>> memory_;
  detail::PeerShape shape_;
  PeerLaunch* launches_ = nullptr;
};
INSTANTIATE_TEST_SUITE_P(Of, OneLaunch, testing::Values(2, 5, 8),
                         testing::PrintToStringParamName());

TEST_P(OneLaunch, GivesTheContractsBits) {
  const auto has_counts = [](const oracle::BufferSpec& spec) { return !spec.counts.empty(); };
  for (const oracle::Problem& problem : peer_problems(GetParam(), 30'000)) {
    if (!problem.buffers.empty() && std::ranges::none_of(problem.buffers, has_counts))
      expect_all_right(problem);
  }
}

}  // namespace
}  // namespace mpx::test
