// The choices that set-up makes, from options, the environment and what the system allows.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <deque>
#include <filesystem>
#include <fstream>

#include "support/expectations.hpp"
#include "support/folder.hpp"
#include "support/variable.hpp"
#include "support/world.hpp"
#include "transport/nccl.hpp"

namespace mpx::test {
namespace {

using testing::HasSubstr;

void with_defaults(const std::function<void(const Communicator&)>& body,
                   const CommOptions& options = {}) {
  World{}.run_unconnected(
      [&](int /*rank*/, const detail::Parts& parts) { body(Communicator(parts.host, options)); });
}

// Makes a system call fail on this thread alone. Returns false if the kernel does not allow that.
bool deny(unsigned call, unsigned error) {
  std::array<sock_filter, 4> filter = {
      {{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
       {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, call},
       {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | error},
       {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog program{filter.size(), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

void expect_with_denied(const std::vector<unsigned>& calls, unsigned error, int denied_rank,
                        Algorithm expected) {
  bool possible = false;
  World{1}.run_unconnected(
      [&](int /*rank*/, const detail::Parts& /*parts*/) { possible = deny(calls[0], error); });
  if (!possible) GTEST_SKIP() << "seccomp filters are not available";
  const World world{3, kShm};
  world.run_unconnected([&](int rank, const detail::Parts& parts) {
    for (const unsigned call : calls) {
      if (rank == denied_rank) deny(call, error);
    }
    const Communicator comm = detail::assemble(parts, world.options());
    EXPECT_EQ(comm.algorithm(), expected);
    expect_usable(comm);
    expect_right(comm, {.collective = oracle::Collective::allgather,
                        .ranks = 3,
                        .buffers = {{.count = 3 << 19, .period = 4099}}});
  });
}

TEST(FallBack, WhenSharedMemoryIsFullOnOneRank) {
  expect_with_denied({SYS_fallocate}, ENOSPC, 2, Algorithm::automatic);
}

TEST(FallBack, WhenThereIsNoMemfd) {
  expect_with_denied({SYS_memfd_create}, ENOSYS, 0, Algorithm::automatic);
}

TEST(FallBack, IsNotNeededWhenAnotherProcesssFilesAreDenied) {
  expect_with_denied({SYS_openat}, EACCES, 1, Algorithm::shm);
}

TEST(FallBack, WhenSocketsAreDeniedToo) {
  expect_with_denied({SYS_openat, SYS_recvmsg}, EACCES, 1, Algorithm::automatic);
}

TEST(FallBack, IsNotNeededWhenCrossProcessReadsAreDenied) {
  expect_with_denied({SYS_process_vm_readv}, EPERM, 1, Algorithm::shm);
}

TEST(FallBack, WhenFilesMayNotGrow) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{std::min<rlim_t>(before.rlim_cur, 1 << 16), before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  with_defaults([](const Communicator& comm) {
    EXPECT_EQ(comm.algorithm(), Algorithm::automatic);
    expect_usable(comm);
  });
  World{6, kTwoLevel}.run([](const Communicator& comm) { expect_usable(comm); });
  setrlimit(RLIMIT_FSIZE, &before);
}

TEST(Settings, DefaultsAreSharedMemoryAndTenMinutesInSilence) {
  testing::internal::CaptureStderr();
  with_defaults([](const Communicator& comm) {
    EXPECT_EQ(comm.algorithm(), Algorithm::shm);
    EXPECT_EQ(comm.timeout(), std::chrono::minutes(10));
    EXPECT_EQ(comm.host(1), "node0");
    expect_usable(comm);
  });
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(Settings, TheEnvironmentAppliesUnlessAnOptionIsSet) {
  const Variable algorithm("MPX_ALGORITHM", "Direct");
  const Variable timeout("MPX_TIMEOUT", "42.5");
  with_defaults([](const Communicator& comm) {
    EXPECT_EQ(comm.algorithm(), Algorithm::direct);
    EXPECT_EQ(comm.timeout().count(), 42.5);
  });
  with_defaults(
      [](const Communicator& comm) {
        EXPECT_EQ(comm.algorithm(), Algorithm::doubling);
        EXPECT_EQ(comm.timeout().count(), 60);
      },
      {.timeout = std::chrono::seconds(60), .algorithm = Algorithm::doubling});
}

TEST(Settings, EachMachineCanPoseAsSeveralHosts) {
  const Variable posing("MPX_RANKS_PER_HOST", "2");
  World{6, {"", Algorithm::automatic, round_robin<2>}}.run([](const Communicator& comm) {
    std::string hosts;
    for (int rank = 0; rank < comm.size(); ++rank) hosts += comm.host(rank) + " ";
    EXPECT_EQ(hosts, "node0#0 node1#0 node0#0 node1#0 node0#1 node1#1 ");
    expect_usable(comm);
  });
  World{2}.run_unconnected([](int rank, const detail::Parts& parts) {
    EXPECT_THAT(
        error_of(ErrorCode::mismatch, [&] { Communicator(parts.host, {.ranks_per_host = rank}); }),
        testing::HasSubstr("(MPX_RANKS_PER_HOST) differs: rank 0 has 0, rank 1 has 1"));
  });
}

TEST(Settings, AnEndlessTimeoutIsAccepted) {
  with_defaults(expect_usable,
                {.timeout = std::chrono::hours::max(), .algorithm = Algorithm::direct});
}

TEST(Settings, OrdinarySpellingsAreTaken) {
  const Variable log("MPX_LOG", "Off\r");
  const Variable posing("MPX_RANKS_PER_HOST", " 2\r");
  const std::vector<std::pair<const char*, double>> cases = {
      {"30s", 30},     {"10m", 600},    {"45\r", 45},   {" 2 H\n", 7200}, {"1.5 min", 90},
      {"1h30m", 5400}, {"9500ms", 9.5}, {"\"60\"", 60}, {"1e3", 1000},    {"\r", 600}};
  for (const auto& spelling : cases) {
    const Variable timeout("MPX_TIMEOUT", spelling.first);
    with_defaults([&](const Communicator& comm) {
      EXPECT_EQ(comm.timeout().count(), spelling.second) << spelling.first;
      EXPECT_EQ(comm.host(1), "node0#0");
    });
  }
}

TEST(Settings, ABadVariableIsNamed) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"MPX_TIMEOUT", "10 years", "MPX_TIMEOUT: '10 years' is not a time such as"},
      {"MPX_TIMEOUT", "1h30", "'1h30' is not a time"},
      {"MPX_TIMEOUT", "1h-30m", "'1h-30m' is not a time"},
      {"MPX_TIMEOUT", "1,5", "'1,5' is not a time"},
      {"MPX_TIMEOUT", "-1", "MPX_TIMEOUT: the timeout must be more than 0 seconds"},
      {"MPX_ALGORITHM", "ring", "MPX_ALGORITHM: unknown algorithm 'ring'"},
      {"MPX_RANKS_PER_HOST", "2.5", "MPX_RANKS_PER_HOST: '2.5' is not a number of ranks"},
      {"MPX_RANKS_PER_HOST", "-1", "MPX_RANKS_PER_HOST: it must not be negative"},
      {"MPX_DOUBLING_BYTES", "64 words", "MPX_DOUBLING_BYTES: '64 words' is not a whole number"},
      {"MPX_DOUBLING_BYTES", "K", "'K' is not a whole number"},
      {"MPX_DOUBLING_BYTES", "nan", "'nan' is not a whole number"},
      {"MPX_SHM_SLOT_BYTES", "2G", "'2G' is not from 512 to 1073741824"},
      {"MPX_WINDOW", "0", "MPX_WINDOW: '0' is not from 1 to 4096"},
      {"MPX_WINDOW", "-4", "'-4' is not from 1 to 4096"},
      {"MPX_LOG", "loud", "MPX_LOG: unknown level 'loud'; use one of: off, warn, info"}};
  for (const auto& words : cases) {
    const Variable variable(words[0], words[1]);
    World{}.run_unconnected([&](int /*rank*/, const detail::Parts& parts) {
      EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { detail::assemble(parts, {}); }),
                  HasSubstr(words[2]));
    });
  }
}

TEST(Settings, AFaultOrDifferenceOnOneRankIsAnErrorOnAll) {
  World{3}.run_unconnected([](int rank, const detail::Parts& parts) {
    const CommOptions timed{.timeout = std::chrono::seconds(rank == 2 ? 0 : 60)};
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { detail::assemble(parts, timed); }),
                HasSubstr("set-up: rank 2: the timeout must be more than 0 seconds"));
    const CommOptions forced{.algorithm = rank == 1 ? Algorithm::direct : Algorithm::automatic};
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { detail::assemble(parts, forced); }),
                HasSubstr("differs: ranks 0, 2 have auto, rank 1 has direct"));
    const CommOptions refusing{.refusal = rank == 1 ? "no data" : ""};
    EXPECT_THAT(error_of(ErrorCode::invalid_argument, [&] { detail::assemble(parts, refusing); }),
                HasSubstr("set-up: rank 1: its arguments are invalid: no data"));
    detail::Parts tuned = parts;
    tuned.tuning.window = rank == 0 ? 4 : 8;
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { detail::assemble(tuned, {}); }),
                HasSubstr("MPX_WINDOW differs: rank 0 has 4, ranks 1-2 have 8"));
  });
}

TEST(Settings, RanksOfDifferentVersionsDoNotStart) {
  World{}.run_unconnected([](int rank, detail::Parts parts) {
    parts.tuning.protocol = 7 + rank;
    EXPECT_THAT(error_of(ErrorCode::mismatch, [&] { detail::assemble(parts, {}); }),
                HasSubstr("different versions of mpx"));
  });
}

TEST(Settings, SharedMemoryCannotBeForcedAcrossHosts) {
  World{2, kSeveralHosts}.run_unconnected([](int /*rank*/, const detail::Parts& parts) {
    EXPECT_THAT(error_of(ErrorCode::invalid_argument,
                         [&] { detail::assemble(parts, {.algorithm = Algorithm::shm}); }),
                HasSubstr("needs all ranks on one host, but rank 0 has node0, rank 1 has node1"));
  });
}

TEST(Settings, TheLogExplainsTheAutomaticChoices) {
  const Variable log("MPX_LOG", "on");
  testing::internal::CaptureStderr();
  World{.size = 4, .mode = kSeveralHosts, .unsized = 0}.run([](const Communicator& comm) {
    for (const std::size_t count : {8, 9, 1000, 500'000}) {
      expect_right(comm, {.ranks = 4, .buffers = {{.count = count, .period = 101}}});
    }
  });
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "mpx: 4 ranks use the transport, not shared memory: each is on a host of its own\n"
            "mpx: allreduce #1 of 8 elements is the first that goes by eager recursive doubling\n"
            "mpx: allreduce #3 of 1000 elements is the first that goes by recursive doubling\n"
            "mpx: allreduce #4 of 500000 elements is the first that goes by direct exchange\n");
}

TEST(Settings, TheLogNamesOneShotAndTheHierarchicalAlgorithm) {
  const Variable log("MPX_LOG", "on");
  const auto log_of = [](int (*host_of)(int), std::size_t count) {
    testing::internal::CaptureStderr();
    World{4, {"", Algorithm::automatic, host_of}}.run([&](const Communicator& comm) {
      expect_right(comm, {.ranks = 4, .buffers = {{.count = count, .period = 101}}});
    });
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_THAT(log_of(one_host, 8), HasSubstr("goes by one-shot\n"));
  EXPECT_THAT(log_of(own_host, 8), HasSubstr("goes by one-shot\n"));
  EXPECT_THAT(log_of(hosts_of<2>, 1 << 19), HasSubstr("goes by the hierarchical algorithm\n"));
}

TEST(Settings, ATuningValueIsTakenInOrdinarySpellings) {
  // Each of 2 ranks owns 128 KiB, and sends 2 messages for each double slot of that.
  for (const auto& [size, rounds] : std::vector<std::pair<const char*, int>>{
           {"16384", 4}, {"8K", 8}, {" 32 KiB\r", 2}, {"0.5m", 1}, {"20kb", 4}}) {
    const Variable slot("MPX_TRANSPORT_SLOT_BYTES", size);
    const int messages = 2 * rounds;
    World{2, kDirect}.run([&](const Communicator& comm) {
      std::vector<float> values(64 << 10, 1);
      comm.allreduce(Buffer{values.data(), values.size(), DType::fp32});
      EXPECT_THAT(values, testing::Each(2));
      EXPECT_EQ(comm.counters().within_host.messages, messages);
    });
  }
}

TEST(Settings, TheLeastOfEachTuningValueGivesTheSameBits) {
  std::deque<Variable> least;
  for (const char* name : {"MPX_SHM_EAGER_BYTES", "MPX_DOUBLING_BYTES", "MPX_SHM_BUDGET_BYTES",
                           "MPX_TRANSPORT_BUDGET_BYTES", "MPX_HIERARCHICAL_BUDGET_BYTES"})
    least.emplace_back(name, "512");
  for (const char* name : {"MPX_TRANSPORT_EAGER_BYTES", "MPX_MESSAGE_COST_BYTES",
                           "MPX_STREAMING_BYTES", "MPX_HANDSHAKE_PEERS", "MPX_COMPRESS_BYTES"})
    least.emplace_back(name, "0");
  for (const char* name : {"MPX_WINDOW", "MPX_UNGROUPED_HOSTS"}) least.emplace_back(name, "1");
  for (const Mode& mode : all_modes()) World{5, mode}.run(expect_usable);
}

TEST(Settings, AskingForAGpuWhereThereIsNoneNamesTheCauseOnEveryRank) {
  if (std::filesystem::exists("/dev/nvidiactl") && MPX_HAS_CUDA)
    GTEST_SKIP() << "this machine has a driver";
  World{2}.run_unconnected([](int /*rank*/, const detail::Parts& parts) {
    EXPECT_THAT(
        error_of(ErrorCode::device, [&] { Communicator(parts.host, {.device = Device::cuda()}); }),
        testing::HasSubstr(MPX_HAS_CUDA ? "ranks 0-1: no GPU can be used: there is no NVIDIA driver"
                                        : "has no CUDA"));
    expect_usable(Communicator(parts.host));
  });
}

TEST(Settings, TheInstalledNcclHasAllThatIsCalled) {
  if (!MPX_HAS_CUDA) GTEST_SKIP() << "this build has no CUDA";
  EXPECT_THAT(error_of(ErrorCode::device, [] { detail::load_nccl("libnowhere.so"); }),
              testing::HasSubstr("cannot load NCCL: libnowhere.so"));
  EXPECT_THAT(error_of(ErrorCode::device, [] { detail::load_nccl("libm.so.6"); }),
              testing::HasSubstr("has no ncclGetVersion"));
  EXPECT_THAT(detail::load_nccl(""), testing::StartsWith("2."));
}

TEST(Settings, DevicesHavePyTorchsNames) {
  EXPECT_EQ(parse_device("CUDA:12"), Device::cuda(12));
  EXPECT_EQ(parse_device("gpu"), Device::cuda());
  EXPECT_EQ(to_string(Device::cuda(0)) + " " + to_string(Device()), "cuda:0 cpu");
  for (const char* bad : {"", "tpu", "cuda:", "cuda:-1", "cuda:1x", "cpu:0", "cuda:99999999999"})
    error_of(ErrorCode::invalid_argument, [&] { parse_device(bad); });
}

TEST(Resources, NothingIsLeftOpenOrMapped) {
  const auto mapped = [] {
    return read_file("/proc/self/maps").find("memfd:mpx") != std::string::npos;
  };
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto before = descriptors();
  World{3}.run([&](const Communicator& comm) {
    EXPECT_TRUE(mapped());
    comm.barrier();
  });
  EXPECT_FALSE(mapped());
  EXPECT_EQ(descriptors(), before);
}

TEST(Resources, ACopyOfAHandleOutlivesTheOriginal) {
  World{}.run_unconnected([](int /*rank*/, const detail::Parts& parts) {
    auto original = std::make_unique<Communicator>(parts.host);
    const Communicator copy = *original;
    original.reset();
    expect_usable(copy);
  });
}

}  // namespace
}  // namespace mpx::test
