// The whole API as a trainer uses it, built against the installed package.
#include <cstdint>
#include <cstdio>
#include <mpx/mpi.hpp>
#include <mpx/mpx.hpp>
#include <vector>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  mpx::CommOptions comm_options;
  comm_options.timeout = std::chrono::seconds(60);
  mpx::Communicator comm = mpx::from_mpi(MPI_COMM_WORLD, comm_options);

  const double loss_scale = 4;
  const std::size_t count = std::size_t{8} * comm.size();
  std::vector<std::uint16_t> gradients(count, 0x4100);  // 8
  std::vector<float> master(8);
  std::vector<std::uint16_t> parameters(count);
  mpx::Buffer grads{gradients.data(), count, mpx::DType::bf16};
  const mpx::Buffer shard{master.data(), master.size(), mpx::DType::fp32};
  const mpx::Buffer weights{parameters.data(), count, mpx::parse_dtype("bf16")};

  mpx::ReduceOptions options;
  options.op = mpx::Op::mean;
  options.accum = mpx::DType::fp32;
  options.scale = 1.0 / loss_scale;
  options.wire = mpx::parse_wire("exact");
  const bool overflow = comm.allreduce(grads, grads, options).found_inf();
  comm.reduce_scatter(grads, shard, options);
  comm.allgather(shard, weights);
  comm.broadcast(weights, /*root=*/0);
  comm.barrier();

  bool caught = false;
  try {
    comm.broadcast(weights, -1);
  } catch (const mpx::Error& error) {
    caught = error.code() == mpx::ErrorCode::invalid_argument;
  }
  MPI_Finalize();
  const bool right = !overflow && caught && master[0] == 0.5F && parameters.back() == 0x3F00;
  std::puts(right ? "right" : "wrong");
  return right ? 0 : 1;
}
