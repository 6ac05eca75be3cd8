// A call that repeats the one before it keeps its plan, and must still be checked like any other.
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

class Repeats : public testing::TestWithParam<Mode> {
 protected:
  const World world_{3, GetParam()};
};

Buffer floats_of(std::vector<float>& values) { return {values.data(), values.size()}; }

TEST_P(Repeats, TakeTheNewAddressesAndMultipliers) {
  world_.run([](const Communicator& comm) {
    for (const std::size_t count : {5, 100'000}) {
      std::vector<std::vector<float>> kept;
      for (const float value : {1.0F, 2.0F, 3.0F}) {
        std::vector<float> input(count, value);
        comm.allreduce(floats_of(input).times(value), floats_of(kept.emplace_back(count)));
      }
      for (std::size_t i = 0; i < kept.size(); ++i)
        EXPECT_EQ(kept[i], std::vector(count, std::array{3.0F, 12.0F, 27.0F}[i]));
    }
  });
}

TEST_P(Repeats, SeeEachOptionThatChanges) {
  world_.run([](const Communicator& comm) {
    const auto result = [&](const ReduceOptions& options) {
      std::vector<float> values(64, 257.0F + static_cast<float>(comm.rank()));
      comm.allreduce(floats_of(values), floats_of(values), options);
      return values.back();
    };
    // In bf16, 257 and 259 round to 256 and 260, 514 to 512, and 772 stays.
    const std::vector<std::pair<ReduceOptions, float>> cases = {{{.op = Op::max}, 259},
                                                                {{.op = Op::mean}, 258},
                                                                {{.accum = DType::bf16}, 772},
                                                                {{.scale = 2}, 1548}};
    for (const auto& [options, expected] : cases) {
      EXPECT_EQ(result({}), 774);
      EXPECT_EQ(result(options), expected);
      EXPECT_EQ(result({}), 774);
      error_of(ErrorCode::mismatch, [&] { result(comm.rank() == 1 ? options : ReduceOptions()); });
    }
  });
}

TEST_P(Repeats, AreRefusedAtBadAddresses) {
  world_.run([](const Communicator& comm) {
    std::vector<float> values(100, 1);
    float* const data = values.data();
    const ConstBuffer input{data, 40};
    const Buffer output{data + 50, 40};
    const std::vector<ConstBuffer> bad_inputs = {
        {nullptr, 40, DType::fp32},
        {reinterpret_cast<char*>(data) + 1, 40, DType::fp32},
        {data + 49, 40},
        {data, 40, DType::fp32, Memory::host, data + 50},
        {data, 40, DType::fp32, Memory::device}};
    for (const ConstBuffer& bad : bad_inputs) {
      comm.allreduce(input, output);
      error_of(ErrorCode::invalid_argument,
               [&] { comm.allreduce(comm.rank() == 1 ? bad : input, output); });
    }
    comm.broadcast(input, output, 0);
    const ConstBuffer empty{data, 0};
    error_of(ErrorCode::invalid_argument,
             [&] { comm.broadcast(comm.rank() == 1 ? empty : input, output, 0); });
    expect_usable(comm);
  });
}

INSTANTIATE_TEST_SUITE_P(Host, Repeats, testing::Values(kShm, kDoubling, kSeveralHosts, kTwoLevel),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace mpx::test
