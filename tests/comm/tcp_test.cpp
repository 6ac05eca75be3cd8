// The transport over TCP, on loopback.
#include <arpa/inet.h>
#include <poll.h>
#include <sys/wait.h>

#include <barrier>
#include <csignal>
#include <deque>
#include <thread>

#include "oracle/suite.hpp"
#include "shm/descriptor.hpp"
#include "support/expectations.hpp"
#include "support/variable.hpp"

namespace mpx::test {
namespace {

using namespace std::chrono_literals;
using testing::ContainsRegex;
using testing::HasSubstr;

struct Endpoints {
  explicit Endpoints(int size) {
    for (int rank = 0; rank < size; ++rank) addresses.push_back(all.emplace_back("lo").address());
  }

  void run(CommOptions options, const std::function<void(const Communicator&)>& body) {
    options.timeout = 120s;
    std::vector<std::jthread> ranks;
    ranks.reserve(all.size());
    for (TcpEndpoint& endpoint : all) {
      ranks.emplace_back([&] {
        try {
          body(endpoint.connect(addresses, options));
        } catch (const std::exception& error) {
          ADD_FAILURE() << error.what();
        }
      });
    }
  }

  std::deque<TcpEndpoint> all;
  std::vector<std::string> addresses;
};

// Connects to an endpoint of this test's, and sends `text`.
detail::Descriptor call_on(const std::string& address, const std::string& text) {
  detail::Descriptor caller(socket(AF_INET, SOCK_STREAM, 0), "socket");
  sockaddr_in to{};
  to.sin_family = AF_INET;
  to.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  to.sin_port = htons(static_cast<std::uint16_t>(std::stoi(address.substr(address.find(':') + 1))));
  EXPECT_EQ(connect(caller.number(), reinterpret_cast<sockaddr*>(&to), sizeof to), 0);
  EXPECT_EQ(send(caller.number(), text.data(), text.size(), 0), text.size());
  return caller;
}

TEST(Tcp, GivesTheContractsBitsOnEveryLayout) {
  const Variable slots("MPX_TRANSPORT_SLOT_BYTES", "16K");
  const Variable packed_from("MPX_COMPRESS_BYTES", "4K");
  const std::vector<std::pair<int, CommOptions>> layouts = {
      {1, {}},
      {2, {.ranks_per_host = 1}},
      {3, {}},
      {3, {.algorithm = Algorithm::doubling}},
      {4, {.ranks_per_host = 1, .compress = Compress::on}},
      {5, {.ranks_per_host = 2}}};
  for (const auto& [size, options] : layouts) {
    Endpoints(size).run(options, [](const Communicator& comm) {
      for (const oracle::Collective collective : oracle::all_collectives()) {
        for (const auto& problem : oracle::suite({collective, DType::bf16}, comm.size(), 1, 70'000))
          expect_right(comm, problem);
      }
    });
  }
}

TEST(Tcp, CarriesMoreThanTheSocketsHoldInBothDirections) {
  const Variable slots("MPX_TRANSPORT_SLOT_BYTES", "16M");
  const Variable budget("MPX_TRANSPORT_BUDGET_BYTES", "1G");
  Endpoints(2).run({.ranks_per_host = 1}, [](const Communicator& comm) {
    expect_right(comm, {.ranks = 2, .buffers = {{.count = 17'000'001, .period = 1009}}});
  });
}

TEST(Tcp, StrangersAreTurnedAwayAndDelayNobody) {
  Endpoints job(2);
  const std::string as_rank_1("\1\0\0\0", 4);
  std::vector<detail::Descriptor> strangers;
  strangers.push_back(call_on(job.addresses[0], std::string(32, '0') + as_rank_1));
  strangers.push_back(
      call_on(job.addresses[0], "GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n"));
  // The key of another rank will not do, nor the right one with a rank that the job lacks.
  const auto key = [&](int rank) {
    return job.addresses[rank].substr(job.addresses[rank].find('/') + 1);
  };
  strangers.push_back(call_on(job.addresses[0], key(1) + as_rank_1));
  strangers.push_back(call_on(job.addresses[0], key(0) + std::string("\2\0\0\0", 4)));
  const std::size_t loud = strangers.size();
  for (int silent = 0; silent < 200; ++silent) strangers.push_back(call_on(job.addresses[0], ""));
  job.run({.ranks_per_host = 1}, [&](const Communicator& comm) {
    expect_usable(comm);
    for (std::size_t i = 0; comm.rank() == 0 && i < loud; ++i) {
      pollfd closed{strangers[i].number(), POLLRDHUP, 0};
      EXPECT_EQ(poll(&closed, 1, 10'000), 1) << i;
    }
  });
}

TEST(Tcp, AKilledRankIsNamedLongBeforeTheDeadlineThoughItsChildLivesOn) {
  std::array<int, 2> pipe_ends{};
  ASSERT_EQ(pipe(pipe_ends.data()), 0);
  const detail::Descriptor from_victim(pipe_ends[0], "pipe");
  const detail::Descriptor to_survivor(pipe_ends[1], "pipe");
  const CommOptions options{.timeout = 60s, .ranks_per_host = 1};
  TcpEndpoint own("lo");
  const pid_t victim = fork();
  if (victim == 0) {
    TcpEndpoint endpoint("lo");
    if (write(pipe_ends[1], endpoint.address().data(), endpoint.address().size()) < 0) _exit(1);
    const Communicator comm =
        endpoint.connect(std::vector{own.address(), endpoint.address()}, options);
    // This one ends when the test closes the pipe.
    if (char byte = 0; fork() == 0) _exit(close(pipe_ends[1]) + (read(pipe_ends[0], &byte, 1) < 0));
    raise(SIGKILL);
  }
  std::string address(128, '\0');
  address.resize(read(pipe_ends[0], address.data(), address.size()));
  const Communicator comm = own.connect(std::vector{own.address(), address}, options);
  EXPECT_THAT(error_of(ErrorCode::transport, [&] { comm.barrier(); }),
              ContainsRegex("^barrier #1: rank 1 on .*#1 is gone, or has failed: "));
  waitpid(victim, nullptr, 0);
}

TEST(Tcp, ALateRankIsNamedAndNothingIsWrittenAfterwards) {
  std::barrier both(2);
  Endpoints(2).run({.ranks_per_host = 1}, [&](const Communicator& comm) {
    std::vector<float> values(1 << 20, 1);
    const auto call = [&] { comm.allreduce(Buffer{values.data(), values.size(), DType::fp32}); };
    if (comm.rank() == 0) {
      comm.set_timeout(0.2s);
      EXPECT_THAT(error_of(ErrorCode::timeout, call), HasSubstr("waiting for rank 1 on "));
    }
    both.arrive_and_wait();
    if (comm.rank() == 1) error_of(ErrorCode::transport, call);
    both.arrive_and_wait();
    EXPECT_EQ(std::ranges::count(values, 1), values.size());
  });
}

TEST(Tcp, ARankThatCannotBeReachedIsNamedWithItsPlaceButNotItsKey) {
  Endpoints job(2);
  job.all.pop_front();
  const std::string error =
      error_of(ErrorCode::transport, [&] { job.all[0].connect(job.addresses); });
  EXPECT_THAT(error,
              ContainsRegex("rank 0 cannot be reached at 127.0.0.1:[0-9]+: Connection refused"));
  EXPECT_THAT(error, testing::Not(HasSubstr(job.addresses[0])));
}

TEST(Tcp, TakesItsInterfaceFromTheArgumentOrElseTheEnvironment) {
  const auto refusal = [] { return error_of(ErrorCode::invalid_argument, [] { TcpEndpoint(); }); };
  const Variable gloo("GLOO_SOCKET_IFNAME", "gloo9");
  {
    const Variable unset("MPX_SOCKET_IFNAME", "");
    EXPECT_THAT(refusal(), ContainsRegex("no network interface 'gloo9' .* one of:.* lo"));
  }
  for (const char* names : {"lo", " \"lo\"\r", "absent0, lo"}) {
    const Variable own("MPX_SOCKET_IFNAME", names);
    EXPECT_THAT(TcpEndpoint().address(), testing::MatchesRegex("127.0.0.1:[0-9]+/[0-9a-f]{32}"));
  }
  const Variable own("MPX_SOCKET_IFNAME", "own9");
  EXPECT_THAT(refusal(), HasSubstr("'own9'"));
  EXPECT_THAT(TcpEndpoint("lo").address(), testing::StartsWith("127.0.0.1:"));
}

TEST(Tcp, AListOfAddressesIsCheckedAndMayHaveLineEnds) {
  const std::string other = TcpEndpoint("lo").address();
  const auto refusal = [](const std::function<std::vector<std::string>(std::string)>& list) {
    TcpEndpoint endpoint("lo");
    return error_of(ErrorCode::invalid_argument,
                    [&] { endpoint.connect(list(endpoint.address())); });
  };
  EXPECT_THAT(refusal([&](const auto&) { return std::vector{other}; }),
              HasSubstr("is not among the 1"));
  EXPECT_THAT(refusal([](const auto& own) {
                return std::vector{own, own};
              }),
              HasSubstr("listed twice"));
  for (const std::string& bad : {std::string(), other.substr(0, 40), "x" + other, other + "0"}) {
    EXPECT_THAT(refusal([&](const auto& own) {
                  return std::vector{own, bad};
                }),
                HasSubstr("address 1: it is not the address of a TcpEndpoint"));
  }
  TcpEndpoint endpoint("lo");
  const std::vector alone = {endpoint.address() + "\r\n"};
  EXPECT_EQ(endpoint.connect(alone).size(), 1);
  EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { endpoint.connect(alone); }),
              HasSubstr("it has been used"));
}

}  // namespace
}  // namespace mpx::test
