// With the argument check off, no call on a device waits for another rank's host.
#include <latch>

#include "device/streams.hpp"
#include "support/expectations.hpp"
#include "support/world.hpp"

namespace mpx::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

class Unchecked : public testing::TestWithParam<Mode> {
 protected:
  void SetUp() override {
    if (!world.uses_nccl()) GTEST_SKIP() << "this needs NCCL, and so 2 GPUs";
  }

  World world{2, GetParam(), tiny_chunks(), 120, /*check_arguments=*/false};
};
INSTANTIATE_TEST_SUITE_P(By, Unchecked, testing::ValuesIn(all_modes()),
                         testing::PrintToStringParamName());

TEST_P(Unchecked, OneRankQueuesItsCallsBeforeAnotherBegins) {
  std::latch queued(1);
  world.run([&](const Communicator& comm) {
    Elements data = repeated(1000, 1);
    if (comm.rank() == 1) queued.wait();
    comm.allreduce(data.buffer());
    const Result last = comm.allreduce(data.buffer());
    if (comm.rank() == 0) {
      EXPECT_FALSE(last.ready());
      queued.count_down();
    }
    EXPECT_THAT(data.values(), Each(4));
    EXPECT_TRUE(last.ready());
  });
}

TEST_P(Unchecked, AnInvalidArgumentFailsTheCommunicatorAndFreesThePeersStream) {
  world.timeout = 3;
  std::latch queued(1);
  std::latch done(2);
  world.run([&](const Communicator& comm) {
    const SideStream stream;
    Elements input = repeated(3000, 1);
    Elements output = repeated(3000, 7);
    if (comm.rank() == 1) {
      queued.wait();  // Or the other would hear of it on the host, and queue nothing.
      EXPECT_THAT(error_of(ErrorCode::invalid_argument,
                           [&] {
                             comm.allreduce({input.buffer().data, 3000});
                           }),
                  AllOf(HasSubstr("the host cannot read it"),
                        HasSubstr("with check_arguments off, that fails the communicator")));
    } else {
      const Result result = comm.allreduce(input.buffer(), output.buffer(), {.stream = stream});
      queued.count_down();
      stream.wait();
      EXPECT_THAT(error_of(ErrorCode::timeout, [&] { result.wait(); }),
                  AllOf(HasSubstr("on the device, in allreduce #1: rank 0 timed out after 3 s"),
                        HasSubstr("waiting for rank 1 on node")));
    }
    EXPECT_THAT(output.values(), Each(7));
    error_of(ErrorCode::aborted, [&] { comm.allreduce(input.buffer()); });
    done.arrive_and_wait();
  });
}

}  // namespace
}  // namespace mpx::test
