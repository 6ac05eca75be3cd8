// Loads a checkpoint if there is one, checks its every bit, takes a step and saves:
//
//   saver DIRECTORY [RANK POINT]
//
// That rank is killed at that call to the file system. saver_test.cpp judges what is printed.
#include <csignal>
#include <cstdio>
#include <string>

#include "mpx/mpi.hpp"
#include "support/disk_hook.hpp"
#include "support/net.hpp"

namespace mpx::test {
namespace {

void run(const std::vector<std::string>& arguments) {
  const Communicator comm = from_mpi(MPI_COMM_WORLD);
  const auto say = [&](const std::string& line) {
    if (comm.rank() == 0) std::puts(line.c_str());
    std::fflush(stdout);
  };
  Net net({20'000, 50}, DType::bf16);
  Net fresh = net;
  ShardedAdamW adam(comm, net.parameters());
  ShardedAdamW replayed(comm, fresh.parameters());
  try {
    if (inspect_checkpoint(arguments[0], comm)) load_checkpoint(arguments[0], adam);
    const auto steps = static_cast<int>(adam.step_count(0));
    train(comm, fresh, replayed, 0, steps);
    say((fingerprint(adam) == fingerprint(replayed) ? "whole " : "torn ") + std::to_string(steps));

    train(comm, net, adam, steps, steps + 1);
    if (arguments.size() == 3 && comm.rank() == std::stoi(arguments[1])) {
      disk_hook() = [left = std::stoi(arguments[2])](auto&&...) mutable {
        return left-- == 0 ? std::raise(SIGKILL) : 0;
      };
    }
    save_checkpoint(arguments[0], adam);
    disk_hook() = {};
    say("saved");
  } catch (const Error& error) {
    say(error.what());
  }
}

}  // namespace
}  // namespace mpx::test

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  mpx::test::run({argv + 1, argv + argc});
  MPI_Finalize();
}
