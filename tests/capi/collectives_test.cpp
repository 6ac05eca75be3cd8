// The communicator and its collectives, through the C API.
#include <array>
#include <cmath>
#include <map>

#include "capi/fixture.hpp"

namespace mpx::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;

TEST_F(CApi, AllreduceFollowsEachOption) {
  // 1.5 in e4m3fn, and 256 and 1 in bf16, whose sum bf16 cannot hold.
  std::uint8_t code = 0x3c;
  std::uint16_t bits = rank == 0 ? 0x4380 : rank == 1 ? 0x3f80 : 0;
  std::array<mpx_buffer_t, 2> inputs = {
      mpx_buffer_t MPX_BUFFER_INIT(&code, 1, MPX_DTYPE_E4M3FN, MPX_MEMORY_HOST),
      mpx_buffer_t MPX_BUFFER_INIT(&bits, 1, MPX_DTYPE_BF16, MPX_MEMORY_HOST)};
  inputs[0].multiplier = own();
  Floats first(1), second(1);
  const std::array outputs = {view(first), view(second)};
  mpx_reduce_options_t options = MPX_REDUCE_OPTIONS_INIT;
  const auto reduce = [&] {
    ASSERT_OK(mpx_allreduce_list(comm, inputs.data(), outputs.data(), 2, &options, nullptr));
  };

  options.scale = 0.5;
  reduce();
  EXPECT_EQ(first[0], 0.75F * total());
  EXPECT_EQ(second[0], size == 1 ? 128 : 128.5F);
  options.accum = MPX_DTYPE_BF16;
  reduce();
  EXPECT_EQ(second[0], 128);

  options = MPX_REDUCE_OPTIONS_INIT;
  options.op = MPX_OP_MAX;
  const float multiplier = 2 * own();
  inputs[0].multiplier_pointer = &multiplier;
  reduce();
  EXPECT_EQ(first[0], 3 * size);
}

TEST_F(CApi, UnevenSlicesAreScatteredAndGathered) {
  std::vector<size_t> counts(size, 0);
  counts.back() = 3;
  Floats whole = {own(), 2 * own(), 3 * own()}, slice(counts[rank]);
  const mpx_buffer_t all = view(whole), part = view(slice);
  mpx_reduce_options_t reduce = MPX_REDUCE_OPTIONS_INIT;
  mpx_gather_options_t gather = MPX_GATHER_OPTIONS_INIT;
  reduce.counts = gather.counts = counts.data();
  reduce.counts_length = gather.counts_length = counts.size();
  ASSERT_OK(mpx_reduce_scatter(comm, &all, &part, &reduce, nullptr));
  ASSERT_OK(mpx_allgather(comm, &part, &all, &gather, nullptr));
  EXPECT_THAT(whole, ElementsAre(total(), 2 * total(), 3 * total()));
}

TEST_F(CApi, AnInfOnOneRankReachesEveryResultAndStatus) {
  Floats values = {last() ? INFINITY : 0.0F};
  const mpx_buffer_t buffer = view(values);
  mpx_broadcast_options_t options = MPX_BROADCAST_OPTIONS_INIT;
  ASSERT_OK(mpx_status_create(comm, &options.status));
  const auto status = owned(options.status, mpx_status_destroy);
  options.check_inf = 1;
  mpx_result_t result = nullptr;
  ASSERT_OK(mpx_broadcast(comm, &buffer, &buffer, size - 1, &options, &result));
  EXPECT_TRUE(flag_of(result));
  EXPECT_EQ(values[0], INFINITY);

  int flag = 0;
  ASSERT_OK(mpx_status_found_inf(options.status, &flag));
  EXPECT_EQ(flag, 1);
  ASSERT_OK(mpx_status_reset(options.status, nullptr));
  ASSERT_OK(mpx_status_found_inf(options.status, &flag));
  EXPECT_EQ(flag, 0);
}

TEST_F(CApi, AsynchronousCallsFinishInOrderAndGiveTheirErrors) {
  Floats values(300'000, own()), other(last() ? 1 : 2);
  const mpx_buffer_t buffer = view(values), uneven = view(other);
  mpx_reduce_options_t options = MPX_REDUCE_OPTIONS_INIT;
  options.async = 1;
  mpx_result_t first = nullptr, wrong = nullptr, second = nullptr;
  ASSERT_OK(mpx_allreduce(comm, &buffer, &buffer, &options, &first));
  ASSERT_OK(mpx_allreduce(comm, &uneven, &uneven, &options, &wrong));
  ASSERT_OK(mpx_allreduce(comm, &buffer, &buffer, &options, &second));
  EXPECT_FALSE(flag_of(second));
  int ready = 0;
  ASSERT_OK(mpx_result_ready(first, &ready));
  EXPECT_EQ(ready, 1);
  EXPECT_THAT(values, Each(total() * static_cast<float>(size)));
  EXPECT_EQ(mpx_result_wait(wrong), size > 1 ? MPX_ERROR_MISMATCH : MPX_SUCCESS);
  mpx_result_destroy(first);
  mpx_result_destroy(wrong);
}

TEST_F(CApi, FeedbackGivesBackWhatTheWireDropped) {
  if (size == 1) GTEST_SKIP() << "one rank has no wire";
  Floats values = {1 + 0x1p-10F}, result(1);
  const mpx_buffer_t input = view(values), output = view(result);
  mpx_reduce_options_t options = MPX_REDUCE_OPTIONS_INIT;
  options.op = MPX_OP_MEAN;
  options.wire = MPX_WIRE_BF16;
  ASSERT_OK(mpx_feedback_create(comm, 0, &options.feedback));
  const auto feedback = owned(options.feedback, mpx_feedback_destroy);
  double sum = 0;
  for (int call = 0; call < 128; ++call) {
    ASSERT_OK(mpx_allreduce(comm, &input, &output, &options, nullptr));
    sum += result[0];
  }
  EXPECT_NEAR(sum / 128, values[0], 0x1p-12);
  mpx_buffer_t state = MPX_BUFFER_INIT(nullptr, 0, 0, 0);
  ASSERT_OK(mpx_feedback_get_state(options.feedback, &state));
  EXPECT_GT(state.count, 0);
}

TEST_F(CApi, OneRanksBadArgumentFailsTheCallOnAll) {
  Floats values(4, 7);
  const mpx_buffer_t good = view(values);
  mpx_buffer_t bad = good;
  mpx_reduce_options_t options = MPX_REDUCE_OPTIONS_INIT;
  const auto expect_refused = [&](const mpx_buffer_t* input, const char* text) {
    auto* result = reinterpret_cast<mpx_result_t>(&values);
    EXPECT_FAILS(
        mpx_allreduce(comm, last() ? input : &good, &good, last() ? &options : nullptr, &result),
        MPX_ERROR_INVALID_ARGUMENT, text);
    EXPECT_EQ(result, nullptr);
  };
  expect_refused(nullptr, "inputs is null");
  bad.dtype = 99;
  expect_refused(&bad, "dtype is 99");
  options.op = -3;
  expect_refused(&good, "op is -3");
  options = {};
  expect_refused(&good, "initialize it with its macro");
  EXPECT_FAILS(last() ? mpx_comm_refuse(comm, "no data") : mpx_barrier(comm, nullptr, nullptr),
               MPX_ERROR_INVALID_ARGUMENT, "no data");
  EXPECT_THAT(values, Each(7));
  expect_usable(comm);
}

TEST_F(CApi, StructsOfOlderAndNewerHeadersWork) {
  Floats values = {own()};
  const mpx_buffer_t buffer = view(values);
  mpx_reduce_options_t older = MPX_REDUCE_OPTIONS_INIT;
  older.struct_size = offsetof(mpx_reduce_options_t, scale);
  older.op = MPX_OP_MEAN;
  older.scale = NAN;
  ASSERT_OK(mpx_allreduce(comm, &buffer, &buffer, &older, nullptr));
  EXPECT_THAT(values[0], FloatEq(mean()));

  struct {
    mpx_reduce_options_t known = MPX_REDUCE_OPTIONS_INIT;
    std::uint64_t added = 0;
  } newer;
  newer.known.struct_size = sizeof newer;
  ASSERT_OK(mpx_allreduce(comm, &buffer, &buffer, &newer.known, nullptr));
  newer.added = 1;
  EXPECT_FAILS(mpx_allreduce(comm, &buffer, &buffer, &newer.known, nullptr),
               MPX_ERROR_INVALID_ARGUMENT, "needs a newer library");

  mpx_counters_t counters = MPX_COUNTERS_INIT;
  counters.struct_size = offsetof(mpx_counters_t, messages_within_host);
  counters.messages_within_host = 12345;
  ASSERT_OK(mpx_comm_get_counters(comm, &counters));
  EXPECT_GE(counters.calls, 2);
  EXPECT_EQ(counters.messages_within_host, 12345);
}

// A user's network library, here MPI.
struct Network {
  static mpx_transport_t describe(Network& network, int rank, int size) {
    mpx_transport_t transport = MPX_TRANSPORT_INIT;
    transport.context = &network;
    transport.rank = rank;
    transport.size = size;
    transport.works_in_background = 0;
    transport.post = post;
    transport.wait = wait;
    transport.last_error = [](void*) { return "the cable is out"; };
    transport.destroy = [](void* context) { ++static_cast<Network*>(context)->destroyed; };
    return transport;
  }

  static mpx_error_t post(void* context, const mpx_message_t* sends, size_t send_count,
                          const mpx_message_t* receives, size_t receive_count, uint64_t* batch) {
    auto& self = *static_cast<Network*>(context);
    if (self.fault == MPX_ERROR_TRANSPORT) return self.fault;
    auto& requests = self.open[*batch = self.batches++];
    if (self.fault != MPX_SUCCESS) return MPX_SUCCESS;
    const auto start = [&](auto function, const mpx_message_t& message) {
      function(message.data, static_cast<int>(message.bytes), MPI_BYTE,
               static_cast<int>(message.peer), 5, MPI_COMM_WORLD, &requests.emplace_back());
    };
    for (size_t i = 0; i < receive_count; ++i) start(MPI_Irecv, receives[i]);
    for (size_t i = 0; i < send_count; ++i) start(MPI_Isend, sends[i]);
    return MPX_SUCCESS;
  }

  static mpx_error_t wait(void* context, uint64_t batch, double /*seconds*/, uint8_t* late) {
    auto& self = *static_cast<Network*>(context);
    auto requests = std::move(self.open.extract(batch).mapped());
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
    if (self.fault == MPX_ERROR_TIMEOUT) late[self.late_peer] = 1;
    return self.fault;
  }

  std::map<uint64_t, std::vector<MPI_Request>> open;
  uint64_t batches = 0;
  mpx_error_t fault = MPX_SUCCESS;
  int late_peer = 0;
  int destroyed = 0;
};

TEST_F(CApi, OneRanksBadOptionFailsSetUpOnAll) {
  mpx_comm_options_t options = MPX_COMM_OPTIONS_INIT;
  if (last()) options.algorithm = 99;
  mpx_comm_t made = comm;
  EXPECT_FAILS(
      mpx_comm_from_mpi(MPI_COMM_WORLD, &options, &made), MPX_ERROR_INVALID_ARGUMENT,
      last() ? "algorithm is 99" : std::to_string(size - 1) + ": its arguments are invalid");
  EXPECT_EQ(made, nullptr);
}

TEST_F(CApi, TcpConnectsRanksThatHaveEachOthersAddresses) {
  mpx_tcp_endpoint_t endpoint = nullptr;
  EXPECT_FAILS(mpx_tcp_listen("absent0", &endpoint), MPX_ERROR_INVALID_ARGUMENT, "'absent0'");
  ASSERT_OK(mpx_tcp_listen("lo", &endpoint));
  const char* address = nullptr;
  ASSERT_OK(mpx_tcp_address(endpoint, &address));
  std::vector<std::array<char, MPX_TCP_ADDRESS_BYTES>> all(size);
  std::string_view(address).copy(all[rank].data(), MPX_TCP_ADDRESS_BYTES - 1);
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all.data(), MPX_TCP_ADDRESS_BYTES, MPI_CHAR,
                MPI_COMM_WORLD);
  std::vector<const char*> addresses(size);
  std::ranges::transform(all, addresses.begin(), [](const auto& text) { return text.data(); });

  mpx_comm_options_t options = MPX_COMM_OPTIONS_INIT;
  options.ranks_per_host = 1;
  options.compress = MPX_COMPRESS_ON;
  mpx_comm_t over_tcp = nullptr;
  ASSERT_OK(mpx_tcp_connect(endpoint, addresses.data(), size, &options, &over_tcp));
  mpx_tcp_destroy(endpoint);
  const auto handle = owned(over_tcp, mpx_comm_destroy);
  Floats values(1 << 18, own());
  const mpx_buffer_t buffer = view(values);
  ASSERT_OK(mpx_allreduce(over_tcp, &buffer, &buffer, nullptr, nullptr));
  EXPECT_THAT(values, testing::Each(total()));
  mpx_counters_t counters = MPX_COUNTERS_INIT;
  ASSERT_OK(mpx_comm_get_counters(over_tcp, &counters));
  EXPECT_EQ(counters.bytes_between_hosts > 0, size > 1);
  EXPECT_LT(counters.bytes_between_hosts, 1 << 16) << "equal values pack well";
}

TEST_F(CApi, CallbacksServeAsATransportAndTheirFaultsAreErrors) {
  if (size == 1) GTEST_SKIP() << "one rank sends nothing";
  for (const mpx_error_t fault : {MPX_ERROR_TRANSPORT, MPX_ERROR_TIMEOUT}) {
    Network network;
    mpx_transport_t transport = Network::describe(network, rank, size);
    const std::string name = "node" + std::to_string(rank);
    transport.host = name.c_str();
    mpx_comm_t over = nullptr;
    ASSERT_OK(mpx_comm_create(&transport, nullptr, &over));
    expect_usable(over);
    const char* host = nullptr;
    ASSERT_OK(mpx_comm_host(over, 1, &host));
    EXPECT_STREQ(host, "node1");

    network.fault = fault;
    network.late_peer = rank == 0 ? 1 : 0;
    EXPECT_FAILS(mpx_barrier(over, nullptr, nullptr), fault,
                 fault == MPX_ERROR_TIMEOUT ? "on node" + std::to_string(network.late_peer)
                                            : "the cable is out");
    EXPECT_EQ(mpx_barrier(over, nullptr, nullptr), MPX_ERROR_ABORTED);
    mpx_comm_destroy(over);
    EXPECT_EQ(network.destroyed, 1);
  }
}

}  // namespace
}  // namespace mpx::test
