// A mistake on any rank is an error on all, writes nothing, and leaves the communicator usable.
#include <cmath>

#include "support/elements.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

constexpr oracle::Code kUntouched = 0x3C00;

// What a rank has to call with. `odd` is true on the last rank alone.
struct Caller {
  const Communicator& comm;
  bool odd;
  Memory memory;
  Elements data;

  Buffer part(std::size_t first, std::size_t count, DType dtype = DType::fp16) {
    return {data.part(first, 0).data, count, dtype, memory};
  }
};

class Mistakes : public testing::TestWithParam<Mode> {
 protected:
  static void expect(ErrorCode code, const std::string& message,
                     const std::function<void(Caller&)>& call, int ranks = 2) {
    static const Bytes untouched = Elements(DType::fp16, 1'000'100, kUntouched).bytes();
    World{ranks, GetParam()}.run([&](const Communicator& comm) {
      Caller caller{comm, comm.rank() == ranks - 1, target().memory, {DType::fp16, untouched}};
      EXPECT_THAT(error_of(code, [&] { call(caller); }), testing::HasSubstr(message));
      EXPECT_TRUE(caller.data.bytes() == untouched) << "an output was written";
      expect_usable(comm);
    });
  }
  static void differs(const std::string& message, const std::function<void(Caller&)>& call,
                      int ranks = 2) {
    expect(ErrorCode::mismatch, message, call, ranks);
  }
  // The last rank makes the mistake, and the other makes a good call.
  static void invalid(const std::string& message, const std::function<void(Caller&)>& call) {
    expect(ErrorCode::invalid_argument, "#1: rank 1: " + message, [&](Caller& c) {
      if (c.odd) return call(c);
      c.comm.allreduce(c.part(0, 8));
    });
  }
};
INSTANTIATE_TEST_SUITE_P(By, Mistakes, testing::ValuesIn(all_modes()),
                         testing::PrintToStringParamName());

TEST_P(Mistakes, DifferentCountsAreNamed) {
  for (const auto& counts : {std::pair(1000, 998), {10, 1'000'000}, {1'000'000, 10}, {0, 5}}) {
    differs("allreduce #1: count differs: rank 0 has " + std::to_string(counts.first) +
                ", rank 1 has " + std::to_string(counts.second),
            [&](Caller& c) { c.comm.allreduce(c.part(0, c.odd ? counts.second : counts.first)); });
  }
  differs("count differs: rank 0 has 4, rank 1 has 5", [](Caller& c) {
    const std::size_t share = c.odd ? 5 : 4;
    c.comm.allgather(c.part(0, share), c.part(10, 2 * share));
  });
}

TEST_P(Mistakes, RanksWithOneValueAreGrouped) {
  differs(
      "count differs: ranks 0-1, 3-5 have 9, ranks 2, 6 have 8",
      [](Caller& c) { c.comm.allreduce(c.part(0, c.comm.rank() % 4 == 2 ? 8 : 9)); }, 7);
  differs(
      "op differs: ranks 0, 2 have sum, rank 1 has max",
      [](Caller& c) {
        c.comm.allreduce(c.part(0, c.odd ? 8 : 9), {.op = c.comm.rank() == 1 ? Op::max : Op::sum});
      },
      3);
}

TEST_P(Mistakes, EachOptionIsCompared) {
  differs("input dtype differs: rank 0 has fp16, rank 1 has bf16",
          [](Caller& c) { c.comm.allreduce(c.part(0, 8, c.odd ? DType::bf16 : DType::fp16)); });
  differs("output dtype differs: rank 0 has fp16, rank 1 has fp32", [](Caller& c) {
    c.comm.allreduce(c.part(0, 8), c.part(8, 8, c.odd ? DType::fp32 : DType::fp16));
  });
  differs("accumulator differs: rank 0 has fp32, rank 1 has fp16", [](Caller& c) {
    c.comm.allreduce(c.part(0, 8), {.accum = c.odd ? DType::fp16 : DType::fp32});
  });
  differs("scale differs: rank 0 has 0.5, rank 1 has 0.25",
          [](Caller& c) { c.comm.allreduce(c.part(0, 8), {.scale = c.odd ? 0.25 : 0.5}); });
  differs("root differs: rank 0 has 0, rank 1 has 1",
          [](Caller& c) { c.comm.broadcast(c.part(0, 8), c.comm.rank()); });
  differs("check_inf differs: rank 0 has false, rank 1 has true",
          [](Caller& c) { c.comm.broadcast(c.part(0, 8), 0, {.check_inf = c.odd}); });
}

TEST_P(Mistakes, DifferentCollectivesAreNamed) {
  differs("collective differs: rank 0 has allreduce, rank 1 has allgather", [](Caller& c) {
    c.odd ? c.comm.allgather(c.part(0, 4), c.part(8, 8)) : c.comm.allreduce(c.part(0, 8));
  });
  differs("collective differs: rank 0 has barrier, rank 1 has broadcast",
          [](Caller& c) { c.odd ? c.comm.broadcast(c.part(0, 500'000), 0) : c.comm.barrier(); });
}

TEST_P(Mistakes, ListsAreComparedBufferByBuffer) {
  differs("number of buffers differs: rank 0 has 2, rank 1 has 1", [](Caller& c) {
    const std::array list = {c.part(0, 4), c.part(4, 4)};
    c.comm.allreduce(std::span(list).first(c.odd ? 1 : 2));
  });
  differs("count of buffer 1 differs: rank 0 has 4, rank 1 has 6", [](Caller& c) {
    c.comm.allreduce(
        std::array{c.part(0, 4), c.part(10, c.odd ? 6 : 4), c.part(20, c.odd ? 4 : 6)});
  });
}

TEST_P(Mistakes, PerRankCountsAreCompared) {
  differs(
      "count for rank 1 differs: ranks 0-1 have 2, rank 2 has 3",
      [](Caller& c) {
        const std::vector<std::size_t> counts = {1, c.odd ? 3U : 2U, c.odd ? 2U : 3U};
        c.comm.reduce_scatter(c.part(0, 6), c.part(8, counts[c.comm.rank()]), {.counts = counts});
      },
      3);
  differs("rank 0 has equal counts, rank 1 has unequal counts", [](Caller& c) {
    c.odd ? c.comm.allgather(c.part(0, 5), c.part(8, 8), {.counts = {3, 5}})
          : c.comm.allgather(c.part(0, 4), c.part(8, 8));
  });
}

TEST_P(Mistakes, ListedEqualCountsAgreeWithNone) {
  World{2, GetParam()}.run([](const Communicator& comm) {
    Elements all(DType::uint8, 4, 1 + comm.rank());
    GatherOptions options;
    if (comm.rank() == 1) options.counts = {2, 2};
    comm.allgather(all.part(std::size_t{2} * comm.rank(), 2), all.buffer(), options);
    EXPECT_EQ(all[1], 1);
    EXPECT_EQ(all[2], 2);
  });
}

TEST_P(Mistakes, BadBuffersOnOneRankAreNamedOnAll) {
  invalid("input is null, but its count is 8", [](Caller& c) {
    c.comm.allreduce({nullptr, 8, DType::fp16, c.memory}, c.part(0, 8));
  });
  invalid("output is null", [](Caller& c) {
    c.comm.allreduce(c.part(0, 8), Buffer{nullptr, 8, DType::fp16, c.memory});
  });
  invalid("input and output partly overlap",
          [](Caller& c) { c.comm.allreduce(c.part(0, 8), c.part(7, 8)); });
  invalid("input and output overlap, which types of different widths must not",
          [](Caller& c) { c.comm.allreduce(c.part(0, 8), c.part(0, 8, DType::fp32)); });
  invalid("input and output partly overlap; in place, the output is this rank's slice",
          [](Caller& c) { c.comm.reduce_scatter(c.part(0, 8), c.part(0, 4)); });
  invalid("input has 8 elements, but output has 7",
          [](Caller& c) { c.comm.allreduce(c.part(0, 8), c.part(8, 7)); });
  invalid("input is not aligned to the 4 bytes of fp32",
          [](Caller& c) { c.comm.allreduce(c.part(1, 8, DType::fp32)); });
  invalid("input has an impossible count", [](Caller& c) { c.comm.allreduce(c.part(0, -1)); });
  invalid("200 is not a valid dtype",
          [](Caller& c) { c.comm.allreduce(c.part(0, 8, static_cast<DType>(200))); });
}

TEST_P(Mistakes, BadListsOnOneRankAreNamedOnAll) {
  invalid("buffers 0 and 2 overlap", [](Caller& c) {
    c.comm.allreduce(std::array{c.part(20, 8), c.part(0, 8), c.part(20, 8)});
  });
  invalid("buffers 0 and 1 overlap", [](Caller& c) {
    c.comm.allreduce(std::array{c.part(0, 8), c.part(8, 8)},
                     std::array{c.part(15, 8), c.part(30, 8)});
  });
  invalid("there are 2 inputs, but 1 outputs", [](Caller& c) {
    c.comm.allreduce(std::array{c.part(0, 8), c.part(8, 8)}, std::array{c.part(0, 8)});
  });
  invalid("buffer 1: input is null", [](Caller& c) {
    c.comm.allreduce(std::array{c.part(0, 8), Buffer{nullptr, 1, DType::fp32, c.memory}});
  });
}

TEST_P(Mistakes, AMultiplierInAnOutputIsRefused) {
  const auto at = [](Caller& c, std::size_t index) {
    return static_cast<const float*>(c.part(index, 0).data);
  };
  invalid("the multiplier lies in the output",
          [&](Caller& c) { c.comm.allreduce(c.part(0, 8).times(at(c, 6)), c.part(0, 8)); });
  invalid("buffers 0 and 1 overlap, or one holds the other's multiplier", [&](Caller& c) {
    c.comm.allreduce(std::array{c.part(0, 8).times(at(c, 10)), c.part(8, 8).times(1)},
                     std::array{c.part(0, 8), c.part(8, 8)});
  });
}

TEST_P(Mistakes, MaxIgnoresTheAccumulatorAltogether) {
  World{2, GetParam()}.run([](const Communicator& comm) {
    Elements value(DType::int32, 1, comm.rank());
    comm.allreduce(value.buffer(),
                   {.op = Op::max, .accum = comm.rank() == 0 ? DType::bf16 : DType::fp16});
    EXPECT_EQ(value[0], 1);
  });
}

TEST_P(Mistakes, BadCountsOnOneRankAreNamedOnAll) {
  const auto scatter = [](const std::vector<std::size_t>& counts) {
    return
        [=](Caller& c) { c.comm.reduce_scatter(c.part(0, 9), c.part(10, 4), {.counts = counts}); };
  };
  invalid("input has 9 elements and output has 4", scatter({}));
  invalid("counts has 3 entries, but needs 2", scatter({1, 4, 4}));
  invalid("output has 4 elements, but counts gives this rank 5", scatter({4, 5}));
  invalid("input has 9 elements, but counts adds up to 8", scatter({4, 4}));
  invalid("input has 9 elements, but counts adds up to more", scatter({~std::size_t{0}, 4}));
  invalid("counts are for reduce_scatter", [](Caller& c) {
    c.comm.allreduce(c.part(0, 8), {.counts = {4, 4}});
  });
}

TEST_P(Mistakes, BadOptionsOnOneRankAreNamedOnAll) {
  const auto with = [](const ReduceOptions& options, DType dtype = DType::fp16) {
    return [=](Caller& c) { c.comm.allreduce(c.part(0, 8, dtype), options); };
  };
  invalid("scale inf is not finite", with({.scale = INFINITY}));
  invalid("scale nan is not finite", with({.scale = NAN}));
  invalid("scale 1e+39 is not finite in fp32", with({.scale = 1e39}));
  invalid("max needs scale 1, not 2", with({.op = Op::max, .scale = 2}));
  invalid("fp16 needs a float accumulator", with({.accum = DType::int32}));
  invalid("int32 has no mean", with({.op = Op::mean}, DType::int32));
  invalid("uint8 needs scale 1", with({.scale = 0.5}, DType::uint8));
  invalid("7 is not a valid wire", with({.wire = static_cast<Wire>(7)}));
  invalid("root 2 is not a rank from 0 to 1", [](Caller& c) { c.comm.broadcast(c.part(0, 8), 2); });
  invalid("int32 inputs take no multiplier", [](Caller& c) {
    c.comm.allreduce(c.part(0, 8, DType::int32).times(2), c.part(0, 8, DType::int32));
  });
}

TEST_P(Mistakes, MemoryIsChecked) {
  const auto mislabelled = [](Caller& c) {
    c.memory = on_device() ? Memory::host : Memory::device;
    c.comm.allreduce(c.part(0, 8));
  };
  if (!on_device())
    return invalid("the buffers are in device memory, but this communicator has no device",
                   mislabelled);

  invalid("input is passed as host memory, but the host cannot read it", mislabelled);
  static float on_host = 0;
  invalid("output is passed as device memory, but it is host memory", [](Caller& c) {
    c.comm.allreduce(c.part(0, 1), {&on_host, 1, DType::fp32, Memory::device});
  });
  invalid("the multiplier is passed as device memory, but it is host memory",
          [](Caller& c) { c.comm.allreduce(c.part(0, 8).times(&on_host), c.part(0, 8)); });
  differs("memory differs: rank 0 has device, rank 1 has host", [](Caller& c) {
    c.comm.allreduce(c.odd ? Buffer{&on_host, 1} : c.part(0, 1, DType::fp32));
  });
}

}  // namespace
}  // namespace mpx::test
