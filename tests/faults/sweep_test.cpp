// Every scenario under every kind of fault, on one host and on several.
#include "faults/sweep.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <string_view>

#include "support/world.hpp"

namespace mpx::test {
namespace {

const Layout kOneHost{{0, 0}};
const Layout kOneHostOverTheTransport{{0, 0}, Algorithm::direct};
const Layout kTwoHosts{{0, 0, 1}};
const Layout kTwoHostsWithDataInTheHandshake{{0, 0, 1}, Algorithm::automatic, kUnsized};

struct Victim {
  const Layout& layout;
  int rank;
};

void sweep_all(const Scenario& scenario, Fault fault, std::initializer_list<Victim> victims) {
  Tally all;
  for (const Victim& victim : victims) {
    const Tally tally = sweep(scenario, fault, victim.layout, victim.rank);
    all.points += tally.points;
    all.failures += tally.failures;
  }
  std::printf("%d points, %d with an error\n", all.points, all.failures);
  EXPECT_GT(all.failures, 0);
}

class Sweep : public testing::TestWithParam<Scenario> {
 protected:
  // In shared memory, only set-up and a mistake use the transport.
  static void sweep_transport(Fault fault) {
    sweep_all(GetParam(), fault,
              {{kOneHost, 0},
               {kOneHostOverTheTransport, 1},
               {kTwoHostsWithDataInTheHandshake, 0},
               {kTwoHosts, 2}});
  }
};
INSTANTIATE_TEST_SUITE_P(Of, Sweep, testing::ValuesIn(all_scenarios()),
                         testing::PrintToStringParamName());

TEST_P(Sweep, ATransportThatThrows) { sweep_transport(Fault::throws); }

TEST_P(Sweep, ATransportThatStalls) { sweep_transport(Fault::stalls); }

TEST_P(Sweep, ARankThatDies) { sweep_transport(Fault::dies); }

TEST_P(Sweep, AnAllocationThatFails) {
  sweep_all(GetParam(), Fault::lacks_memory_once,
            {{kOneHost, 1}, {kTwoHostsWithDataInTheHandshake, 0}});
}

TEST_P(Sweep, MemoryThatRunsOut) {
  sweep_all(GetParam(), Fault::lacks_memory_for_good, {{kOneHost, 0}, {kTwoHosts, 2}});
}

TEST(ABitThatFlips, InASaveLeavesAWholeCheckpoint) {
  const Scenario& save =
      *std::ranges::find(all_scenarios(), std::string_view("save"), &Scenario::name);
  sweep_all(save, Fault::flips_a_bit,
            {{kOneHostOverTheTransport, 0}, {kOneHostOverTheTransport, 1}});
}

}  // namespace
}  // namespace mpx::test
