#include <cstring>

#include "oracle/device_memory.hpp"
#include "support/expectations.hpp"
#include "support/wires.hpp"

namespace mpx::test {
namespace {

using oracle::Collective;
using testing::HasSubstr;

constexpr int kRanks = 3;
constexpr std::size_t kSlice = 500;
constexpr std::size_t kCount = kRanks * kSlice;

// One rank's part in a call that recurs with the same gradient.
struct Bucket {
  Values call(ErrorFeedback* feedback, float loss_scale = 1, bool unscale = true) const {
    Elements input = floats(gradient);
    Elements output(out, collective == Collective::reduce_scatter ? kSlice : kCount);
    const ReduceOptions options = {
        .scale = unscale ? 1.0 / loss_scale : 1, .wire = wire, .feedback = feedback};
    if (collective == Collective::allgather) {
      comm.allgather(input.part(0, kSlice), output.buffer(), {.wire = wire, .feedback = feedback});
    } else if (collective == Collective::reduce_scatter) {
      comm.reduce_scatter(input.buffer().times(loss_scale), output.buffer(), options);
    } else {
      comm.allreduce(input.buffer().times(loss_scale), output.buffer(), options);
    }
    return output.values();
  }

  [[nodiscard]] std::vector<double> exact() const {
    std::vector<double> all;
    for (int rank = 0; rank < kRanks; ++rank) {
      const Values values = normal(kCount, rank);
      if (reduces(collective)) add_to(all, values);
      if (!reduces(collective)) all.insert(all.end(), values.begin(), values.begin() + kSlice);
    }
    if (collective != Collective::reduce_scatter) return all;
    return {&all[comm.rank() * kSlice], &all[comm.rank() * kSlice] + kSlice};
  }

  const Communicator& comm;
  Wire wire = Wire::mxfp8;
  Collective collective = Collective::allreduce;
  DType out = DType::bf16;
  Values gradient = normal(kCount, comm.rank());
};

void overwrite(const Buffer& to, const Bytes& bytes) {
  ASSERT_EQ(to.count, bytes.size());
  if (on_device()) return oracle::upload(to.data, bytes.data(), bytes.size());
  std::memcpy(to.data, bytes.data(), bytes.size());
}

class Feedback : public testing::TestWithParam<Wire> {};
INSTANTIATE_TEST_SUITE_P(On, Feedback, testing::ValuesIn(kLossyWires), wire_name);

TEST_P(Feedback, MakesTheMeanOfManyCallsFarMoreExactThanOne) {
  const int calls = on_device() ? 50 : 200;
  for (const Mode& mode : {kShm, kPairs}) {
    World{kRanks, mode, on_device() ? detail::Tuning() : tiny_chunks()}.run(
        [&](const Communicator& comm) {
          for (const Collective collective : oracle::all_collectives().first(3)) {
            const Bucket bucket{comm, GetParam(), collective};
            ErrorFeedback feedback;
            std::vector<double> mean;
            for (int call = 0; call < calls; ++call)
              add_to(mean, bucket.call(&feedback), 1.0 / calls);
            const double gain = relative_error(bucket.call(nullptr), bucket.exact()) /
                                relative_error(mean, bucket.exact());
            EXPECT_GT(gain, 10) << to_string(collective);
            if (comm.rank() == 0 && collective == Collective::allreduce)
              RecordProperty(mode.name, std::to_string(gain));
          }
        });
  }
}

TEST_P(Feedback, HasTheHostsBitsOnADeviceAndInAnyChunks) {
  const auto run = [](const detail::Tuning& tuning) {
    std::vector<std::pair<Values, Bytes>> ends(kRanks);
    World{kRanks, kPairs, tuning}.run([&](const Communicator& comm) {
      ErrorFeedback feedback;
      for (const float scale : {3.0F, 100.0F, 0.7F})
        ends[comm.rank()].first = Bucket{comm, GetParam()}.call(&feedback, scale);
      ends[comm.rank()].second = bytes_of(feedback.state());
    });
    return ends;
  };
  EXPECT_EQ(run(tiny_chunks()), on_host([&] { return run({}); }));
}

TEST(ErrorFeedback, SurvivesChangesOfTheLossScale) {
  World{kRanks, kPairs}.run([](const Communicator& comm) {
    const Bucket bucket{comm};
    ErrorFeedback steady;
    ErrorFeedback unscaled;
    ErrorFeedback still_scaled;
    for (const float scale : {65536.0F, 32768.0F, 4.0F, 1024.0F}) {
      const Values expected = bucket.call(&steady);
      EXPECT_EQ(bucket.call(&unscaled, scale), expected);
      still_scaled.set_loss_scale(scale);
      Values carried = bucket.call(&still_scaled, scale, /*unscale=*/false);
      for (float& value : carried) value /= scale;
      EXPECT_EQ(carried, expected);
    }
  });
}

TEST(ErrorFeedback, IsLeftAsItWasByAFlaggedCallAndByOneThatIsUndone) {
  World{kRanks, kPairs, tiny_chunks()}.run([](const Communicator& comm) {
    for (const Collective collective : oracle::all_collectives().first(3)) {
      const Bucket bucket{comm, Wire::fp8, collective};
      Bucket overflowing = bucket;
      Bucket huge = bucket;
      if (comm.rank() == 2) overflowing.gradient[kSlice - 1] = NAN;
      huge.gradient = normal(kCount, 9, 1e30F);
      ErrorFeedback clean;
      ErrorFeedback skipping;
      for (int step = 0; step < 3; ++step) {
        overflowing.call(&skipping);
        huge.call(&skipping);
        skipping.undo();
        EXPECT_EQ(bucket.call(&skipping), bucket.call(&clean));
      }
      EXPECT_EQ(bytes_of(skipping.state()), bytes_of(clean.state()));
    }
  });
}

TEST(ErrorFeedback, GoesOnFromItsSavedBytesAndRefusesThemInAnotherLayout) {
  std::vector<Bytes> saved(kRanks);
  std::vector<Values> next(kRanks);
  World{kRanks, kPairs}.run([&](const Communicator& comm) {
    ErrorFeedback feedback;
    Bucket{comm}.call(&feedback);
    saved[comm.rank()] = bytes_of(feedback.state());
    next[comm.rank()] = Bucket{comm}.call(&feedback);
    EXPECT_NE(next[comm.rank()], Bucket{comm}.call(nullptr));
  });
  const auto resume = [&](const Communicator& comm, const Bytes& bytes) {
    ErrorFeedback feedback(bytes.size(), comm.device());
    overwrite(feedback.state(), bytes);
    return Bucket{comm}.call(&feedback);
  };
  const auto refusal = [&](const Communicator& comm, const Bytes& bytes) {
    return error_of(ErrorCode::invalid_argument, [&] { resume(comm, bytes); });
  };
  World{kRanks, kPairs}.run([&](const Communicator& comm) {
    Bytes bytes = saved[comm.rank()];
    EXPECT_EQ(resume(comm, bytes), next[comm.rank()]);
    EXPECT_EQ(std::string(bytes.begin(), bytes.begin() + 9), "mpx-feed\1");
    bytes[8] = 2;
    EXPECT_THAT(refusal(comm, bytes), HasSubstr("format version 2, and this mpx reads 1"));
    bytes[0] = 0;
    EXPECT_THAT(refusal(comm, bytes), HasSubstr("bytes that no error feedback has saved"));
  });
  World{kRanks, kShm}.run([&](const Communicator& comm) {
    EXPECT_THAT(refusal(comm, saved[comm.rank()]), HasSubstr("another layout of hosts"));
  });
}

TEST(ErrorFeedback, MisuseIsAnErrorOnAllRanksThatLeavesItUsable) {
  World{kRanks, kPairs}.run([](const Communicator& comm) {
    ErrorFeedback feedback;
    Elements data(DType::fp32, kCount + comm.rank());
    const auto refusal = [&](std::size_t count, const ReduceOptions& options,
                             ErrorCode code = ErrorCode::invalid_argument) {
      return error_of(code, [&] { comm.allreduce(data.part(0, count), options); });
    };
    const ReduceOptions options = {.wire = Wire::int8, .feedback = &feedback};
    EXPECT_THAT(refusal(data.size(), options, ErrorCode::mismatch), HasSubstr("count differs"));
    EXPECT_THAT(refusal(8, {.feedback = &feedback}), HasSubstr("needs a lossy wire"));
    EXPECT_THAT(refusal(8, {.scale = 0, .wire = Wire::int8, .feedback = &feedback}),
                HasSubstr("too near 0"));
    EXPECT_THAT(refusal(8, {.wire = Wire::int8, .feedback = comm.rank() == 1 ? &feedback : nullptr},
                        ErrorCode::mismatch),
                HasSubstr("whether there is error feedback differs"));
    comm.allreduce(data.part(0, kCount), options);
    EXPECT_THAT(refusal(kCount - 1, options), HasSubstr("it has served another call"));
    EXPECT_FALSE(comm.allreduce(data.part(0, kCount), options).found_inf());
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { feedback.set_loss_scale(NAN); }),
                HasSubstr("the loss scale"));
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [] { ErrorFeedback(7); }),
                HasSubstr("has 7 bytes"));
  });
}

}  // namespace
}  // namespace mpx::test
