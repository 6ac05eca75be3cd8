// Counts, offsets and lists.
#include <atomic>
#include <thread>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using oracle::BufferSpec;
using oracle::Collective;
using oracle::Pattern;

class Shapes : public testing::TestWithParam<Mode> {
 protected:
  // A misaligned problem between guard bytes. Where the count does not divide, the first ranks
  // get one more.
  static oracle::Problem problem(Collective collective, int ranks, std::size_t count, DType dtype) {
    BufferSpec spec{
        .count = count, .in = dtype, .out = dtype, .pattern = Pattern::wide, .seed = count};
    for (int rank = 0; is_sliced(collective) && count % ranks != 0 && rank < ranks; ++rank) {
      spec.counts.push_back((count + ranks - 1 - rank) / ranks);
    }
    return {.collective = collective,
            .ranks = ranks,
            .buffers = {spec},
            .root = static_cast<int>(count % ranks),
            .in_place = count / 2 % 2 == 0,
            .misaligned = true,
            .memory = target().memory};
  }
};
INSTANTIATE_TEST_SUITE_P(By, Shapes, testing::ValuesIn(all_modes()),
                         testing::PrintToStringParamName());

TEST_P(Shapes, EveryCountTo260IsRightAtAnyOffset) {
  World{3, GetParam(), tiny_chunks()}.run([](const Communicator& comm) {
    for (const Collective collective : oracle::all_collectives()) {
      for (const DType dtype : {DType::fp32, DType::bf16, DType::e4m3fn}) {
        for (std::size_t count = 0; count <= 260; ++count)
          expect_right(comm, problem(collective, 3, count, dtype));
      }
    }
  });
}

TEST_P(Shapes, ALargePrimeIsRight) {
  World{3, GetParam()}.run([](const Communicator& comm) {
    for (const Collective collective : oracle::all_collectives()) {
      oracle::Problem large = problem(collective, 3, 2'000'003, DType::bf16);
      large.buffers[0].period = 4099;
      expect_right(comm, large);
    }
  });
}

TEST_P(Shapes, FewerElementsThanRanksAreRight) {
  World{7, GetParam()}.run([](const Communicator& comm) {
    for (const Collective collective : oracle::all_collectives()) {
      for (std::size_t count = 0; count < 7; ++count)
        expect_right(comm, problem(collective, 7, count, DType::fp16));
    }
  });
}

TEST_P(Shapes, ABuffersBitsDoNotDependOnWhatIsJoinedToIt) {
  World{5, GetParam()}.run([&](const Communicator& comm) {
    constexpr std::size_t kAlone = 100;
    const BufferSpec spec{.count = kAlone, .pattern = Pattern::ordered};
    const oracle::Data data({.ranks = 5}, spec);
    const auto sum_with = [&](std::size_t before, std::size_t after) {
      Elements joined(DType::fp32, before + kAlone + after);
      for (std::size_t i = 0; i < kAlone; ++i) joined.set(before + i, data.input(comm.rank(), i));
      comm.allreduce(joined.buffer());
      std::vector<oracle::Code> bits;
      bits.reserve(kAlone);
      for (std::size_t i = 0; i < kAlone; ++i) bits.push_back(joined[before + i]);
      return bits;
    };
    const auto alone = sum_with(0, 0);
    // This crosses every threshold, from an eager message to several rounds.
    for (std::size_t extra = 1; extra < 1'000'000; extra *= 3) {
      EXPECT_EQ(sum_with(0, extra), alone) << extra;
      EXPECT_EQ(sum_with(extra, 0), alone) << extra;
    }
  });
}

TEST_P(Shapes, AListOfManyBuffersOfMixedTypesGoesInOneCall) {
  World{3, GetParam()}.run([](const Communicator& comm) {
    for (const Collective collective : oracle::all_collectives()) {
      oracle::Problem list = problem(collective, 3, 0, DType::bf16);
      for (std::size_t i = 0; i < 2000; ++i) {
        const std::size_t count = i == 700 ? 150'001 : oracle::mix(1, i) % 90;
        list.buffers.push_back(problem(collective, 3, count, all_dtypes()[i % 10]).buffers[0]);
        list.buffers.back().seed = i;
      }
      expect_right(comm, list);
    }
  });
}

TEST_P(Shapes, AnEmptyListIsACall) {
  World{2, GetParam()}.run([](const Communicator& comm) {
    EXPECT_FALSE(comm.allreduce(BufferList()).found_inf());
    EXPECT_FALSE(comm.allgather(BufferList(), BufferList()).found_inf());
    expect_usable(comm);
  });
}

TEST_P(Shapes, OneInputMayFeedTwoOutputs) {
  World{2, GetParam()}.run([&](const Communicator& comm) {
    Elements input(DType::bf16, 5000, 0x3F80);
    Elements narrow(DType::bf16, 5000);
    Elements wide(DType::fp32, 5000);
    comm.allreduce(std::array{input.buffer(), input.buffer()},
                   std::array{narrow.buffer(), wide.buffer()});
    EXPECT_EQ(narrow, Elements(DType::bf16, 5000, 0x4000));
    EXPECT_EQ(wide, Elements(DType::fp32, 5000, 0x40000000));
  });
}

TEST_P(Shapes, CountersKeepWorkingPast31And32Bits) {
  for (const int bits : {31, 32}) {
    World world{3, GetParam(), tiny_chunks()};
    world.tuning.first_sequence = (std::uint64_t{1} << bits) - 5;
    world.run([&](const Communicator& comm) {
      for (std::size_t call = 0; call < 12; ++call) {
        expect_right(comm, problem(oracle::all_collectives()[call % 4], 3, call % 3 == 0 ? 9 : 3000,
                                   DType::bf16));
      }
      EXPECT_THAT(
          error_of(ErrorCode::invalid_argument, [&] { comm.broadcast(Buffer(), -1); }),
          testing::StartsWith("broadcast #" + std::to_string((std::uint64_t{1} << bits) + 8)));
    });
  }
}

TEST_P(Shapes, NoRankLeavesABarrierBeforeAllHaveCome) {
  std::atomic<int> arrived = 0;
  World{6, GetParam()}.run([&](const Communicator& comm) {
    for (int round = 1; round <= 6; ++round) {
      if (comm.rank() == round - 1) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      ++arrived;
      comm.barrier();
      EXPECT_GE(arrived, 6 * round);
    }
  });
}

}  // namespace
}  // namespace mpx::test
