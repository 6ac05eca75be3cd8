// What calls ask of the device, as the simulator counts it.
#include "device/streams.hpp"
#include "sim/costs.hpp"
#include "step/shapes.hpp"
#include "support/expectations.hpp"
#include "support/net.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

TEST(Cost, NoCollectiveWaitsOrAllocatesEvenTheFirstTime) {
  for (const Mode& mode : all_modes()) {
    World{5, mode, tiny_chunks()}.run([](const Communicator& comm) {
      const SideStream stream;
      Elements all(DType::bf16, 5000);
      Elements shard(DType::e4m3fnuz, 1000);
      Elements codes(DType::e4m3fn, 100);
      Elements scale(DType::fp32, 1);
      Status status;
      // The device never starts, so a call that waited for it would not return.
      const auto gate = sim::hold(stream.get());
      const sim::Counts cost = cost_of([&] {
        for (int call = 0; call < 100; ++call) comm.allreduce(all.part(0, 8), {.stream = stream});
        comm.allreduce(all.buffer(), {.stream = stream, .status = &status});
        comm.reduce_scatter(all.buffer(), shard.buffer(), {.stream = stream});
        comm.allgather(shard.buffer(), all.buffer(), {.stream = stream});
        comm.broadcast(all.buffer(), 3, {.stream = stream});
        quantize(all.part(0, 100), {}, codes.buffer(), scale.buffer(), {stream});
        dequantize(codes.buffer(), scale.buffer(), {}, all.part(0, 100), {stream});
        EXPECT_FALSE(comm.barrier({stream}).ready());
      });
      EXPECT_EQ(cost.waits, 0);
      EXPECT_EQ(cost.allocations, 0);
    });
  }
}

TEST(Cost, ASmallCallOverNcclIsOneGroupAndItsConfirmation) {
  const auto expect_cheap = [](const Communicator& comm) {
    Status status(comm.device());
    for (const auto& [bytes, groups] : {std::pair(4000, 1), std::pair(64 << 10, 2)}) {
      Elements data = repeated(bytes / 2, 1, DType::bf16);
      const sim::Counts cost = cost_of([&] { comm.allreduce(data.buffer(), {.status = &status}); });
      EXPECT_EQ(cost.groups, groups);
      EXPECT_LE(cost.launches, 6);
      EXPECT_THAT(data.values(), testing::Each(8));
    }
  };
  World{8, kSeveralHosts}.run(expect_cheap);
  sim::set_hardware({.peer_access = sim::PeerAccess::refused});
  World{8}.run(expect_cheap);
  sim::set_hardware({});
}

TEST(Cost, RecursiveDoublingIsOneGroupForEachLevel) {
  World{8, kDoubling}.run([](const Communicator& comm) {
    Elements data(DType::bf16, 2100);
    EXPECT_EQ(cost_of([&] { comm.allreduce(data.part(0, 2000)); }).groups, 3);
    EXPECT_EQ(cost_of([&] { comm.allreduce(data.buffer()); }).groups, 4)
        << "NCCL may split these, so they are confirmed";
  });
}

TEST(Cost, SumsOverlapTheTransfersOfLaterChunks) {
  World{2, kDirect, tiny_chunks()}.run([](const Communicator& comm) {
    constexpr int kRounds = 20;
    Elements input(DType::bf16, std::size_t{2} * 512 * kRounds);
    Elements shard(DType::fp32, input.size() / 2);
    // Only rank 0 counts, since its waiting runs rank 1's groups as early as they can run.
    const sim::Counts cost = cost_of([&] {
      const Result result = comm.reduce_scatter(input.buffer(), shard.buffer());
      if (comm.rank() == 0) result.wait();
      float token = 0;
      comm.allreduce({&token, 1});
    });
    // For each round but the last: packing the next, the tick after the wait, and the sum.
    EXPECT_GE(cost.overlapped, comm.rank() == 0 ? 3 * (kRounds - 1) : 0);
  });
}

TEST(Cost, AStepWaitsOnceAndAllocatesNothing) {
  for (const double norm_type : {2.0, 3.0}) {
    World{3}.run([&](const Communicator& comm) {
      const SideStream stream;
      Net net({4000, 30, 500}, DType::bf16, DType::bf16);
      std::vector<Parameter> parameters = net.parameters();
      parameters[1].in_norm = false;
      ShardedAdamW adam(comm, parameters, {.max_grad_norm = 1, .norm_type = norm_type});
      LossScaler scaler(comm);
      Elements other(DType::fp32, 100);
      Elements codes(DType::e4m3fn, 100);
      const auto step = [&] {
        scaler.fp8().cast("x", TensorRole::forward, other.buffer(), codes.buffer(), {stream});
        scaler.allreduce(std::array{other.buffer()}, {.stream = stream});
        adam.reduce(std::array<std::size_t, 1>{2}, scaler, stream);
        EXPECT_TRUE(adam.step(scaler, stream).applied());
      };
      step();
      const sim::Counts cost = cost_of(step);
      EXPECT_EQ(cost.waits, 1);
      EXPECT_EQ(cost.allocations, 0);
      stream.wait();
    });
  }
}

TEST(Cost, AQueuedStepOfGpt2IsElevenLaunchesAndNoWait) {
  World{8}.run([](const Communicator& comm) {
    const WithoutKernels only_counting;
    const SideStream stream;
    const bench::Shapes model = bench::gpt2_model();
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, 4 * model.parameters()));
    auto* next = static_cast<std::uint16_t*>(memory);
    std::vector<Parameter> parameters;
    for (const std::size_t count : model.counts) {
      parameters.push_back({std::to_string(parameters.size()),
                            {next, count, DType::bf16, Memory::device},
                            {next + count, count, DType::bf16, Memory::device}});
      next += 2 * count;
    }
    {
      ShardedAdamW adam(comm, parameters, {.max_grad_norm = 1});
      LossScaler scaler(comm);
      adam.queue_step(scaler, {stream});
      // The device stands still, so a step that waited for it would not return.
      const auto gate = sim::hold(stream.get());
      for (int step = 0; step < 3; ++step) {
        const sim::Counts cost =
            cost_of([&] { EXPECT_FALSE(adam.queue_step(scaler, {stream}).ready()); });
        EXPECT_EQ(cost.launches, 11);
        EXPECT_EQ(cost.groups + cost.waits + cost.allocations, 0);
      }
    }
    cudaFree(memory);
  });
}

TEST(Cost, AnOptimizerHasLoadedItsKernelsOnceItIsMade) {
  World{2}.run([](const Communicator& comm) {
    Net net({4000}, DType::bf16, DType::bf16);
    const ShardedAdamW adam(comm, net.parameters());
    Elements masters(DType::fp32, 4000);
    EXPECT_EQ(
        cost_of([&] { adam.gather_state(0, StateKind::master, masters.buffer()); }).allocations, 0);
  });
}

TEST(Cost, ManyTensorsShareLaunches) {
  World{2}.run([](const Communicator& comm) {
    Net net(std::vector<std::size_t>(2000, 256), DType::bf16, DType::bf16);
    ShardedAdamW adam(comm, net.parameters());
    EXPECT_LT(cost_of([&] { adam.step(); }).launches, 200);
  });
}

}  // namespace
}  // namespace mpx::test
