// Calls are ordered on streams, and graphs can capture them.
#include <cmath>

#include "device/streams.hpp"
#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/net.hpp"
#include "support/wires.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::HasSubstr;

class Streams : public testing::TestWithParam<Mode> {
 protected:
  static World world(int ranks) { return {ranks, GetParam(), tiny_chunks()}; }
  // Only NCCL can be captured.
  static World world_for_graphs() {
    return world(world(3).uses_nccl() ? 3 : world(2).uses_nccl() ? 2 : 1);
  }
};
INSTANTIATE_TEST_SUITE_P(By, Streams, testing::ValuesIn(all_modes()),
                         testing::PrintToStringParamName());

constexpr std::size_t kCount = 5003;

TEST_P(Streams, ACallComesAfterEarlierWorkAndBeforeLater) {
  world(3).run([](const Communicator& comm) {
    const SideStream stream;
    Elements ones = repeated(kCount, 1);
    Elements data(DType::fp32, kCount);
    Elements result(DType::fp32, kCount);
    Elements zeros(DType::fp32, kCount);
    stream.copy(data, ones);
    comm.allreduce(data.buffer(), {.stream = stream});
    stream.copy(result, data);
    stream.copy(data, zeros);
    stream.wait();
    EXPECT_THAT(result.values(), Each(3));
    EXPECT_THAT(data.values(), Each(0));
  });
}

TEST_P(Streams, AGraphsReplaysCarryTheErrorFeedbackOn) {
  world_for_graphs().run([](const Communicator& comm) {
    const SideStream stream;
    Elements input = floats(normal(300, comm.rank()));
    Elements called(DType::bf16, 300);
    Elements replayed(DType::bf16, 300);
    ErrorFeedback of_calls;
    ErrorFeedback of_graph;
    const Graph graph(stream, [&] {
      comm.allreduce(input.buffer(), replayed.buffer(),
                     {.wire = Wire::fp8, .stream = stream, .feedback = &of_graph});
    });
    for (int step = 0; step < 3; ++step) {
      comm.allreduce(input.buffer(), called.buffer(), {.wire = Wire::fp8, .feedback = &of_calls})
          .wait();
      graph.launch(stream);
      stream.wait();
      EXPECT_EQ(replayed, called);
    }
  });
}

TEST_P(Streams, CallsOnSeveralRunInOrderAndShareAStatus) {
  world(3).run([](const Communicator& comm) {
    const std::array<SideStream, 3> streams;
    Elements data = repeated(kCount, 1);
    Elements bad = repeated(3, comm.rank() == 1 ? INFINITY : 0);
    Status status;
    comm.allreduce(bad.buffer(), {.stream = streams[2], .status = &status});
    for (const SideStream& stream : streams)
      comm.allreduce(data.buffer(), {.stream = stream, .status = &status});
    EXPECT_TRUE(status.found_inf());
    EXPECT_THAT(data.values(), Each(27));

    comm.allreduce(bad.buffer(), {.stream = streams[0], .status = &status});
    status.reset(streams[1]);
    comm.allreduce(data.buffer(), {.stream = streams[2], .status = &status});
    EXPECT_FALSE(status.found_inf());
    float on_host = NAN;
    comm.allreduce({&on_host, 1}, {.status = &status});
    EXPECT_TRUE(status.found_inf());
  });
}

TEST_P(Streams, AnyNumberOfResultsKeepTheirFlags) {
  world(2).run([](const Communicator& comm) {
    Elements inputs = floats({0, comm.rank() == 0 ? NAN : 0});
    Elements output(DType::fp32, 1);
    std::vector<Result> results;
    for (std::size_t call = 0; call < 300; ++call) {
      comm.allreduce(inputs.part(1, 1), output.buffer());
      results.push_back(comm.allreduce(inputs.part(call % 7 == 0 ? 1 : 0, 1), output.buffer()));
    }
    for (std::size_t call = 0; call < 300; ++call)
      EXPECT_EQ(results[call].found_inf(), call % 7 == 0);
  });
}

TEST_P(Streams, AResultAndItsOutputOutliveTheCommunicator) {
  const World ranks = world(3);
  ranks.run_unconnected([&](int /*rank*/, const detail::Parts& parts) {
    const SideStream stream;
    Elements data = repeated(kCount, 2);
    const Result result =
        detail::assemble(parts, ranks.options()).allreduce(data.buffer(), {.stream = stream});
    EXPECT_FALSE(result.found_inf());
    EXPECT_THAT(data.values(), Each(6));
  });
}

TEST_P(Streams, AGraphReplaysEveryCollectiveBesideOtherCalls) {
  world_for_graphs().run([](const Communicator& comm) {
    const auto n = static_cast<float>(comm.size());
    const SideStream stream;
    const SideStream other;
    Elements input(DType::bf16, kCount * comm.size());
    Elements shard(DType::fp32, kCount);
    Elements output(DType::fp32, input.size());
    Elements half(DType::fp16, input.size());
    Elements eager = repeated(kCount, 1);
    Status narrowing(comm.device());
    Status status(comm.device());
    const Graph graph(stream, [&] {
      status.reset(stream);
      narrowing.reset(stream);
      comm.reduce_scatter(input.buffer(), shard.buffer(), {.stream = stream, .status = &status});
      comm.allgather(shard.buffer(), output.buffer(), {.stream = stream});
      comm.barrier({stream});
      comm.allreduce(output.buffer(), {.stream = stream});
      comm.broadcast(output.buffer(), 0, {.stream = stream});
      convert(output.buffer(), half.buffer(), {stream, &narrowing});
      comm.allreduce(eager.buffer(), {.stream = other});
    });
    EXPECT_THAT(half.values(), Each(0)) << "capturing runs nothing";
    other.wait();
    EXPECT_THAT(eager.values(), Each(n)) << "but for the call beside it";
    for (const float value : {1.0F, INFINITY, 3.0F, 0x1p20F}) {
      input.assign(Values(input.size(), value));
      eager.assign(Values(kCount, 5));
      graph.launch(stream);
      const Result beside = comm.allreduce(eager.buffer(), {.stream = other});
      EXPECT_FALSE(beside.found_inf());
      EXPECT_EQ(status.found_inf(), std::isinf(value));
      EXPECT_EQ(narrowing.found_inf(), value > 3);
      stream.wait();
      EXPECT_THAT(half.values(), Each(value > 3 ? INFINITY : value * n * n));
      EXPECT_THAT(eager.values(), Each(5 * n));
    }
  });
}

TEST(Capture, IsRefusedWhereItCouldNotWork) {
  World{1}.run([](const Communicator& comm) {
    const SideStream stream;
    Net net({10});
    ShardedAdamW adam(comm, net.parameters());
    LossScaler scaler(comm);
    Elements codes(DType::e4m3fn, 10);
    const std::array gradients = {net.gradients[0].buffer()};
    const auto refusal = [](const std::function<void()>& call) {
      return error_of(ErrorCode::invalid_argument, call);
    };
    Result captured;
    const Graph graph(stream, [&] {
      Status late;
      EXPECT_THAT(refusal([&] { comm.allreduce(gradients, {.stream = stream, .status = &late}); }),
                  HasSubstr("Status(comm.device())"));
      for (const auto& call : std::vector<std::function<void()>>{
               [&] { adam.step(scaler, stream); },
               [&] { scaler.allreduce(gradients, {.stream = stream}); },
               [&] { scaler.unscale(gradients, stream); },
               [&] { grad_norm(comm, gradients, {.stream = stream}); },
               [&] {
                 scaler.fp8().cast("x", TensorRole::forward, gradients[0], codes.buffer(),
                                   {stream});
               }}) {
        EXPECT_THAT(refusal(call), HasSubstr("a graph cannot capture this call"));
      }
      captured = comm.allreduce(gradients, {.stream = stream});
    });
    graph.launch(stream);
    EXPECT_THAT(refusal([&] { captured.wait(); }), HasSubstr("name a Status"));
    EXPECT_TRUE(adam.step(scaler, stream).applied());
  });
}

TEST(Optimizer, TakesEachPartOfAStepOnAnotherStream) {
  for (const double norm_type : {2.0, 3.0}) {
    const auto run = [&] {
      std::vector<std::uint64_t> result;
      World{3, kDirect, tiny_chunks()}.run([&](const Communicator& comm) {
        const std::array<SideStream, 3> streams;
        Net net({3000, 50, 1200}, DType::bf16, DType::bf16);
        net.randomize_gradients(comm.rank());
        ShardedAdamW adam(comm, net.parameters(), {.max_grad_norm = 0.1, .norm_type = norm_type});
        for (int step = 0; step < 3; ++step) {
          adam.reduce(std::array<std::size_t, 2>{2, 1}, streams[step]);
          adam.reduce(std::array<std::size_t, 1>{0}, streams[(step + 1) % 3]);
          adam.finish(streams[(step + 2) % 3]);
          adam.apply(streams[step]);
        }
        streams[2].wait();
        const auto hashes = fingerprint(adam);
        if (comm.rank() == 0) result = hashes;
      });
      return result;
    };
    EXPECT_EQ(run(), on_host(run));
  }
}

TEST(Optimizer, MovesBetweenHostAndDeviceThroughACheckpoint) {
  const TemporaryFolder folder;
  std::vector<std::uint64_t> result;
  const auto run = [&](int ranks, int first, int end) {
    World{ranks}.run([&](const Communicator& comm) {
      Net net({300'000, 77}, DType::bf16);
      ShardedAdamW adam(comm, net.parameters());
      Elements own(DType::int32, 1, first == 0 ? 42 : 0);
      if (first != 0) load_checkpoint(folder.path(), adam, {{"own", own.buffer()}});
      EXPECT_EQ(own[0], 42);
      train(comm, net, adam, first, end);
      save_checkpoint(folder.path(), adam, {{"own", own.buffer()}});
      const auto hashes = fingerprint(adam);
      if (comm.rank() == 0) result = hashes;
    });
    return result;
  };
  const auto expected = on_host([&] { return run(1, 0, 4); });
  run(2, 0, 1);
  on_host([&] { return run(4, 1, 2); });
  EXPECT_EQ(run(1, 2, 4), expected);
}

TEST(Placement, AnEmptyBufferGoesWithDeviceMemory) {
  World{2}.run([](const Communicator& comm) {
    Elements all = repeated(5, 1);
    Elements weight = floats({2});
    Elements shard(DType::fp32, 5);
    const Buffer own = comm.rank() == 0 ? shard.buffer() : Buffer();
    comm.reduce_scatter(all.buffer().times(static_cast<const float*>(weight.buffer().data)), own,
                        {.counts = {5, 0}});
    comm.allgather(own, all.buffer(), {.counts = {5, 0}});
    comm.allreduce(std::array{Buffer(), all.buffer()});
    EXPECT_THAT(all.values(), Each(8));
  });
}

TEST(Placement, MistakesAreNamed) {
  World{1}.run([](const Communicator& comm) {
    const auto refusal = [](const std::function<void()>& call) {
      return error_of(ErrorCode::invalid_argument, call);
    };
    Elements data(DType::fp32, 1);
    float plain = 0;
    void* pinned = nullptr;
    check_cuda(cudaHostAlloc(&pinned, sizeof(float), 0));
    EXPECT_THAT(refusal([&] {
                  convert({pinned, 1, DType::fp32, Memory::device}, data.buffer());
                }),
                HasSubstr("input is passed as device memory, but it is pinned host memory"));
    cudaFreeHost(pinned);
    EXPECT_THAT(refusal([&] {
                  convert({&plain, 1}, {data.buffer().data, 1});
                }),
                HasSubstr("output is passed as host memory, but the host cannot read it"));
    EXPECT_THAT(refusal([&] {
                  grad_norm(comm, std::array{Buffer{&plain, 1}, data.buffer()});
                }),
                HasSubstr("buffer 1: the gradient is on cuda:0, but the call runs on cpu"));
    EXPECT_THAT(refusal([&] {
                  ShardedAdamW(comm, {{"w", data.buffer(), {&plain, 1}}});
                }),
                HasSubstr("parameter 'w': the gradient is on cpu, but the call runs on cuda:0"));

    ShardedAdamW on_host(comm, {{"w", {&plain, 1}, {&plain, 1}}});
    EXPECT_TRUE(on_host.step().applied()) << "a communicator with a device serves the host too";
  });
}

}  // namespace
}  // namespace mpx::test
